import re
import shutil

from rig import ROOT
from rig.manual import blocks
from rig.site import Site

FOLDERS = ("cli", "client", "contract", "gateway", "host", "scheduler", "store", "tasks", "worker")


def test_toy_kind_of_the_manual_runs_in_a_copy_of_the_source(tmp_path, sample):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / "source" / "speechfleet" / folder)
    description, unit = (each.text for each in blocks(ROOT / "docs" / "adding-a-kind.md"))
    kinds = tmp_path / "source/speechfleet/contract/kinds.py"
    text = kinds.read_text().replace("\nKINDS = {", f"\n{description}\nKINDS = {{")
    kinds.write_text(text.replace("for kind in (", "for kind in (_LOUDNESS, "))
    (tmp_path / "source/speechfleet/worker/models/loudness.py").write_text(unit)
    with Site(tmp_path, embedded=True) as site:
        run = site.run("transcribe", sample, "--unit", "meter", env={"PYTHONPATH": str(tmp_path / "source")})
    assert re.fullmatch(r"-\d+ dB\. -\d+ dB\.", run.stdout.strip()), run.stderr
