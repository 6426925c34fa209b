"""Loads a tiny Parakeet compiled with FP8, and saves what it and an eager one make of some windows.

python -m rig.compiled_parakeet FOLDER, where the folder has the model and `windows.pickle`
"""

import pickle
import sys
from pathlib import Path

import torch

from rig.parakeet import searched
from rig.units import load

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    windows = pickle.loads((folder / "windows.pickle").read_bytes())
    eager = load(folder, "parakeet", engine="torch", precision="bfloat16")
    unit = load(folder, "parakeet", engine="torch", precision="float8", compile=True, awaits_compiling=True)
    engine = unit.engine
    for function in (engine.encoder._encoder.run_block, engine.greedy.step, engine.favouring.advance):
        function._function = None  # A call that isn't compiled now fails.
    encoded = eager.engine.encode(windows)
    outputs = [
        (torch.cat(each.encode(windows)).numpy(), searched(each, unit, encoded))
        for each in (engine, eager.engine)
    ]
    (folder / "outputs.pickle").write_bytes(pickle.dumps(outputs))
