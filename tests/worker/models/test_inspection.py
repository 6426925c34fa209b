import json
from pathlib import Path

import pytest

from speechfleet.contract import FleetError
from speechfleet.contract.kinds import read_unit
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.loading import fetch_unit
from speechfleet.worker.models.runtime.hub import model_folder

MODELS = {
    "whisper": "openai/whisper-tiny",
    "ctc": "facebook/wav2vec2-base-960h",
    "llm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TOKENIZERS = ("tokenizer.json", "vocab.json")


def copy_of(kind, without=()):
    folder = Path("model").absolute()
    folder.mkdir()
    for path in model_folder(MODELS[kind], None, lambda *_: None).iterdir():
        if path.name not in without:
            (folder / path.name).symlink_to(path)
    return folder


def inspect(kind, folder):
    fetch_unit(
        read_unit({"kind": kind, "model": str(folder)}), LoadContext("cpu", None, 1, Path(), lambda *_: None)
    )


@pytest.mark.parametrize("kind", MODELS)
def test_whole_model_passes_and_one_with_no_tokenizer_does_not(kind):
    folder = copy_of(kind)
    inspect(kind, folder)
    for name in TOKENIZERS:
        (folder / name).unlink(missing_ok=True)
    with pytest.raises(FleetError, match="has no tokenizer.*save_pretrained"):
        inspect(kind, folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_config.json", b"{}", "only a LoRA adapter.*merge_and_unload"),
        ("model.bin", b"", "a CTranslate2 conversion"),
        ("q4.gguf", b"", "GGUF weights"),
        ("notes.txt", b"", "no model.safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", b"", "damaged or cut short"),
        ("model-00001-of-00002.safetensors", b"", "no model.safetensors.index.json"),
    ],
)
def test_unusable_weights_are_named_with_the_remedy(name, content, message):
    folder = copy_of("whisper", without=["model.safetensors"])
    (folder / name).write_bytes(content)
    with pytest.raises(FleetError, match=message):
        inspect("whisper", folder)


def test_weights_that_were_copied_only_in_part_are_found():
    weights = copy_of("whisper") / "model.safetensors"
    with weights.open("rb") as file:
        start = file.read(1_000_000)
    weights.unlink()
    weights.write_bytes(start)
    with pytest.raises(FleetError, match="cut short"):
        inspect("whisper", weights.parent)


def test_missing_shard_is_named():
    folder = copy_of("whisper")
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    (folder / "model.safetensors").rename(folder / shards["a"])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(FleetError, match=f"no {shards['b']}"):
        inspect("whisper", folder)


@pytest.mark.parametrize(("kind", "name"), [("llm", "config.json"), ("ctc", "preprocessor_config.json")])
def test_missing_settings_are_named(kind, name):
    with pytest.raises(FleetError, match=f"no {name}"):
        inspect(kind, copy_of(kind, without=[name]))


@pytest.mark.parametrize(
    ("kind", "actual", "message"),
    [
        ("whisper", "ctc", "not a Whisper model"),
        ("parakeet", "whisper", "not a Parakeet"),
        ("llm", "ctc", "doesn't continue text"),
    ],
)
def test_model_of_another_kind_is_refused(kind, actual, message):
    with pytest.raises(FleetError, match=message):
        inspect(kind, copy_of(actual))
