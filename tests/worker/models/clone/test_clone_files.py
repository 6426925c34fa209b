import json
import shutil
import subprocess
import sys

from rig.units import load

SCRIPT = """
import sys
from rig.units import load
print(load(sys.argv[1], "clone", codec_revision=sys.argv[2]).identity)
"""


def test_codec_of_another_repository_is_missed_by_pull_and_loaded_at_its_pinned_revision(
    site, pocket, tmp_path
):
    model, revision = shutil.copytree(pocket, tmp_path / "model"), "a" * 40
    described = json.loads((path := model / "processor_config.json").read_text())
    described["audio_tokenizer"]["audio_tokenizer_name_or_path"] = "maker/codec"
    path.write_text(json.dumps(described))
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    env |= {
        "SPEECHFLEET_UNITS__CLONE__MODEL": str(model),
        "SPEECHFLEET_UNITS__CLONE__CODEC_REVISION": revision,
    }
    assert "FAIL  clone: maker/codec is not on this worker" in site.run("pull", "clone", env=env).stdout
    shutil.copytree(pocket / "codec", tmp_path / "hub" / "models--maker--codec" / "snapshots" / revision)
    assert "clone: is ready" in site.run("pull", "clone", env=env).stdout
    identity = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, model, revision], env=site.env | env, text=True
    )
    assert identity.strip() == load(pocket, "clone").identity
