"""Reading a Whisper model in the layout that transformers saves."""

import itertools
from pathlib import Path

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError
from speechfleet.worker.models.runtime.weights import SavedModel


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
        """How many encoder positions (20 ms each) too early the cross-attention puts words. It is added to word times.

        The values were measured for Whisper tiny, base and small. Other models get zero.
        """
        return {(384, 4): -3, (512, 6): 2, (768, 12): 2}.get((self.d_model, self.decoder_layers), 0)

    @property
    def timing_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs whose cross-attention follows the audio, and so gives word times.

        If the model lists none, or lists ones that distillation removed, all heads in the decoder's upper half are
        used.
        """
        heads = range(self.decoder_attention_heads)
        are_valid = all(layer < self.decoder_layers and head in heads for layer, head in self.alignment_heads)
        if self.alignment_heads and are_valid:
            return self.alignment_heads
        return list(itertools.product(range(self.decoder_layers // 2, self.decoder_layers), heads))


class Checkpoint(SavedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        config = self.json("config.json")
        if config.get("model_type") != "whisper":
            raise FleetError(
                "load_failed",
                f"{folder} is not a Whisper model as transformers saves it. "
                'For another speech model, set kind = "transformers".',
            )
        generation = self.json("generation_config.json")
        self.shape = Shape.model_validate(
            config | {key: value for key, value in generation.items() if value is not None}
        )
