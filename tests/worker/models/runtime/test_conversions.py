import subprocess
import sys
from pathlib import Path

import pytest

from rig.parakeet import tiny_parakeet
from speechfleet.contract.transient import is_disk_full
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint as ParakeetCheckpoint
from speechfleet.worker.models.parakeet.onnx_engine import OnnxEngine as ParakeetEngine
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary as ParakeetVocabulary
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.hub import model_folder
from speechfleet.worker.models.whisper.checkpoint import Checkpoint
from speechfleet.worker.models.whisper.onnx_engine import OnnxEngine
from speechfleet.worker.models.whisper.vocabulary import Vocabulary
from speechfleet.worker.residency import HostProbe, Limits, ResidencyManager, UnitSpec

WORKER = """
import sys, time
from pathlib import Path
from speechfleet.worker.models.runtime.conversions import converted

def convert(folder):
    print("converted")
    (folder / "out").write_text("half")
    time.sleep(0.5)
    (folder / "out").write_text("whole")

print((converted(Path("model"), Path("cache"), "test", convert) / "out").read_text())
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").write_text("old")
    return tmp_path / "model"


def copy_of(model):
    def convert(folder):
        (folder / "out").write_text((model / "model.safetensors").read_text())

    return converted(model, model.parent / "cache", "test", convert) / "out"


def test_workers_that_ask_at_once_convert_once_and_see_only_the_whole(model):
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    lines = sorted(line for worker in workers for line in worker.communicate()[0].split())
    assert lines == ["converted", "whole", "whole", "whole"]


def test_changed_model_is_converted_again_and_the_old_copy_goes(model):
    old = copy_of(model)
    (model / "model.safetensors").write_text("newer")
    assert copy_of(model).read_text() == "newer"
    assert not old.exists()


def test_failed_conversion_is_never_used(model):
    def fail(folder):
        (folder / "out").write_text("half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        converted(model, model.parent / "cache", "test", fail)
    assert copy_of(model).read_text() == "old"


def test_full_disk_is_told_as_such_whatever_the_converter_raises_and_the_draft_goes(model):
    def fail(folder):
        (folder / "out").write_text("half")
        raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")

    with pytest.raises(OSError, match="No space left") as caught:
        converted(model, model.parent / "cache", "test", fail)
    assert (is_disk_full(caught.value), list(model.parent.glob("cache/*/*"))) == (True, [])


def test_what_a_conversion_leaves_in_memory_is_no_part_of_the_units_size(model):
    libraries = []

    def load():
        converted(model, model.parent / "cache", "test", lambda _: libraries.append(b"x" * 200 * 2**20))
        return b"w" * 50 * 2**20

    manager = ResidencyManager({"a": UnitSpec(load)}, HostProbe(), Limits(), inline=True)
    manager.warm("a")
    assert manager.status()[0].bytes == pytest.approx(50 * 2**20, abs=25 * 2**20)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_converting_to_onnx_leaves_no_weights_mapped_that_would_later_shrink_the_units_size(tmp_path):
    whisper = Checkpoint(model_folder("openai/whisper-tiny", None, lambda *_: None))
    tiny_parakeet(tmp_path / "parakeet")
    parakeet = ParakeetCheckpoint(tmp_path / "parakeet")
    mapped = Path("/proc/self/maps").read_text
    files = [str((each.folder / "model.safetensors").resolve()) for each in (whisper, parakeet)]
    before = list(map(mapped().count, files))
    OnnxEngine(whisper, Vocabulary(whisper), tmp_path / "cache", 1)
    ParakeetEngine(parakeet, ParakeetVocabulary(parakeet), tmp_path / "cache", 1, 10)
    assert all(mapped().count(file) <= count for file, count in zip(files, before, strict=True))


def test_two_links_to_one_file_share_its_conversion(model, tmp_path):
    folders = []
    for name in ("one.onnx", "other.onnx"):
        (tmp_path / name).symlink_to(model / "model.safetensors")
        folders.append(converted(tmp_path / name, tmp_path / "cache", "test", lambda _: None))
    assert folders[0] == folders[1]
