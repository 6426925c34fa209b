import os
import subprocess
import sys

SCRIPT = """
from speechfleet.worker.units.hub import model_folder
folder = model_folder("openai/whisper-tiny", None, lambda activity, share: print(activity, share))
print((folder / "model.safetensors").exists())
"""


def test_download_reports_progress_and_is_then_found_with_no_network(tmp_path):
    def fetch(**variables):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path)} | variables
        return subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True).splitlines()

    *announced, whole = fetch()
    assert whole == "True"
    assert announced[0] == "downloading openai/whisper-tiny None"
    assert 0 < max(float(line.split()[-1]) for line in announced[1:]) <= 1
    assert fetch(HF_HUB_OFFLINE="1") == ["True"]
