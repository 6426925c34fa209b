"""The workflow that publishes the images."""

import re
import subprocess

import yaml

from rig import ROOT, conda

WORKFLOW = ROOT / ".github/workflows/images.yml"


def test_workflow_passes_actionlint_and_a_misspelt_one_would_not():
    # With these two off, the outcome doesn't depend on which other linters the machine has.
    command = [conda.program("actionlint", "actionlint"), "-shellcheck=", "-pyflakes=", "-"]

    def findings(text):
        linted = subprocess.run(command, input=text, capture_output=True, text=True)
        return linted.returncode, linted.stdout

    assert findings(WORKFLOW.read_text()) == (0, "")
    assert "traget" in findings(WORKFLOW.read_text().replace("matrix.target", "matrix.traget"))[1]


def test_workflow_publishes_each_stage_that_runs_as_the_images_user():
    stages = re.split(r"^FROM \S+ AS ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)[1:]
    targets = {stage.split()[0] for stage in stages if "\nUSER speechfleet" in stage}
    matrix = yaml.safe_load(WORKFLOW.read_text())["jobs"]["publish"]["strategy"]["matrix"]
    assert set(matrix["target"]) == targets == {"cpu", "cuda"}
