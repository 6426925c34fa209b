"""Reading a Whisper model in the layout that transformers saves."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from tokenizers import Tokenizer

from speechfleet.contract.errors import FleetError

Weights = NDArray[np.float32]


class Shape(BaseModel):
    """The part of config.json that the engines need."""

    d_model: int
    num_mel_bins: int
    vocab_size: int
    encoder_layers: int
    encoder_attention_heads: int
    decoder_layers: int
    decoder_attention_heads: int
    max_target_positions: int = 448
    suppress_tokens: list[int] | None = None
    is_multilingual: bool | None = None
    alignment_heads: list[tuple[int, int]] = []

    @property
    def attention_lead(self) -> int:
        """By how many positions the timing heads run ahead of the sound. Measured for tiny, base and small."""
        return {(384, 4): -3, (512, 6): 2, (768, 12): 2}.get((self.d_model, self.decoder_layers), 0)

    @property
    def timing_heads(self) -> list[tuple[int, int]]:
        """The layers and heads that follow the sound. A distilled model may list layers that it has lost."""
        heads = range(self.decoder_attention_heads)
        every = [
            (layer, head) for layer in range(self.decoder_layers // 2, self.decoder_layers) for head in heads
        ]
        is_sound = all(layer < self.decoder_layers and head in heads for layer, head in self.alignment_heads)
        return self.alignment_heads if self.alignment_heads and is_sound else every


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = self._json("config.json")
        if config.get("model_type") != "whisper":
            raise FleetError(
                "load_failed",
                f"{folder} is not a Whisper model as transformers saves it. "
                'For another speech model, set kind = "transformers".',
            )
        generation = self._json("generation_config.json")
        self.shape = Shape.model_validate(
            config | {key: value for key, value in generation.items() if value is not None}
        )

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "tokenizer.json"
        if path.exists():
            return Tokenizer.from_file(str(path))
        # Many fine-tuned models come with the older vocab.json and merges.txt alone.
        from transformers import AutoTokenizer

        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(self.folder).backend_tokenizer
        return tokenizer

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Weights:
        return np.asarray(self._readers[name](), dtype=np.float32)

    @cached_property
    def _readers(self) -> dict[str, Callable[[], Any]]:
        """One tensor is read at a time, so converting a large model needs little more memory than the result."""
        readers: dict[str, Callable[[], Any]] = {}
        if paths := sorted(self.folder.glob("model*.safetensors")):
            import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
            from safetensors import safe_open

            for path in paths:
                file: Any = safe_open(path, framework="numpy")
                readers |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        elif paths := sorted(self.folder.glob("pytorch_model*.bin")):
            import torch

            for path in paths:
                tensors = torch.load(path, map_location="cpu", weights_only=True)
                readers |= {name: tensor.float for name, tensor in tensors.items()}
        else:
            raise FleetError("load_failed", f"{self.folder} has no model.safetensors or pytorch_model.bin.")
        return {name.removeprefix("model."): reader for name, reader in readers.items()}

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
