"""Reading a model's files, in the layout that transformers saves, without importing transformers."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from speechfleet.contract.errors import FleetError

Weights = NDArray[np.float32]


class SavedModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def json(self, name: str) -> dict[str, Any]:
        """The contents of one of the model's JSON files, or an empty dict if it is missing."""
        path = self.folder / name
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "tokenizer.json"
        if path.exists():
            return Tokenizer.from_file(str(path))
        # Many fine-tuned models have only the older vocab.json and merges.txt, so transformers must convert those.
        from transformers import AutoTokenizer

        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(self.folder).backend_tokenizer
        return tokenizer

    def close(self) -> None:
        """Unmap the weights' files, whose pages count as this process's memory. A later read maps them again."""
        vars(self).pop("_readers", None)

    def layer(self, name: str) -> tuple[Weights, Weights]:
        """A layer's weight and bias. The bias is zeros if the layer has none."""
        weight = self[f"{name}.weight"]
        bias = self[f"{name}.bias"] if f"{name}.bias" in self else np.zeros(len(weight), np.float32)
        return weight, bias

    def names(self) -> list[str]:
        return list(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Weights:
        return np.asarray(self._readers[name](), dtype=np.float32)

    @cached_property
    def _readers(self) -> dict[str, Callable[[], Any]]:
        return self.readers("numpy")

    def readers(self, framework: str) -> dict[str, Callable[[], Any]]:
        """A function for each tensor that reads it. Reading one at a time keeps a large conversion's memory low."""
        readers: dict[str, Callable[[], Any]] = {}
        if paths := sorted(self.folder.glob("model*.safetensors")):
            import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
            from safetensors import safe_open

            for path in paths:
                file: Any = safe_open(path, framework=framework)
                readers |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        elif paths := sorted(self.folder.glob("pytorch_model*.bin")):
            import torch

            for path in paths:
                tensors = torch.load(path, map_location="cpu", weights_only=True)
                readers |= {name: tensor.float for name, tensor in tensors.items()}
        else:
            raise FleetError("load_failed", f"{self.folder} has no model.safetensors or pytorch_model.bin.")
        return {name.removeprefix("model."): reader for name, reader in readers.items()}
