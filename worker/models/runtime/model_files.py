"""Checking that a model's folder has what a load needs, and saying what to do if it doesn't."""

import fnmatch
import json
import re
from collections.abc import Collection
from pathlib import Path

_TOKENIZERS = ("tokenizer.json", "vocab.*", "tekken.json", "*.model", "*.spm", "*.tiktoken")
#: The name of a model's weights as one file, and the pattern of their shards, in order of preference.
_WEIGHTS = {
    "model.safetensors": re.compile(r"model(\.safetensors)?-\d+-of-\d+\.safetensors"),
    "pytorch_model.bin": re.compile(r"pytorch_model-\d+-of-\d+\.bin"),
}
#: What a model with no usable weights is instead, and the remedy, by a file that it has.
_OTHER_FORMATS = {
    "adapter_config.json": "only a LoRA adapter, and not the model that it adapts. Merge the two with peft's "
    "merge_and_unload(), and save the result and its tokenizer with save_pretrained()",
    "model.bin": "a CTranslate2 conversion. Use the model that it was converted from",
    "*.gguf": "GGUF weights. Use the model that they were converted from",
    "*.nemo": "a NeMo archive. Convert it to the layout of transformers",
    "*.pt": "a bare checkpoint. Convert it to the layout of transformers",
}
_LFS_POINTER = b"version https://git-lfs"


def weight_files(names: Collection[str]) -> list[str]:
    """One copy of the weights, where a model has several formats and precisions. Raises ValueError if it has none."""
    for whole, shard in _WEIGHTS.items():
        if whole in names:
            return [whole]
        if shards := list(filter(shard.fullmatch, names)):
            return shards
    for pattern, description in _OTHER_FORMATS.items():
        if fnmatch.filter(names, pattern):
            raise ValueError(f"it has {description}.")
    raise ValueError(
        "it has no model.safetensors or pytorch_model.bin. Name the folder that save_pretrained() wrote."
    )


def check_folder(folder: Path, *, has_tokenizer: bool) -> None:
    """Raise ValueError, with the remedy, if a file is missing or damaged."""
    names = {path.name for path in folder.glob("*") if path.is_file()}
    weights = weight_files(names)
    if weights[0] not in _WEIGHTS:
        weights = _shards(folder, weights[0])
    for name in ("config.json", *weights):
        if name not in names:
            raise ValueError(f"it has no {name}. Copy the model's whole folder.")
    if has_tokenizer and not any(fnmatch.filter(names, pattern) for pattern in _TOKENIZERS):
        raise ValueError(
            "it has no tokenizer, such as tokenizer.json. Save that of the base model there, "
            "with AutoProcessor.from_pretrained(BASE).save_pretrained(FOLDER)."
        )
    for name in weights:
        _check_weights(folder / name)


def _shards(folder: Path, shard: str) -> list[str]:
    """The names of all the shards that belong with this one."""
    index = next(f"{whole}.index.json" for whole, pattern in _WEIGHTS.items() if pattern.fullmatch(shard))
    if not (folder / index).is_file():
        raise ValueError(f"it has no {index}. Copy the model's whole folder.")
    return sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))


def _check_weights(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"its {path.name} is only a Git LFS pointer. Run git lfs pull there.")
    if path.suffix == ".safetensors":
        try:
            safe_open(path, framework="numpy")  # This compares the header with the file's size.
        except SafetensorError:
            raise ValueError(f"its {path.name} is damaged or cut short. Copy it again.") from None
