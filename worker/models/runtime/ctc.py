"""Running a CTC model of transformers on a batch, with the result that each window gives alone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.pretrained import Batching
from speechfleet.worker.models.runtime.torch_layers import inference

#: In these, the attention mask hides padding from all but the first convolutions.
_MASKED_TYPES = ("hubert", "unispeech", "unispeech-sat", "wav2vec2", "wavlm")


class _EachAlone(nn.Module):  # type: ignore[misc]
    """Runs those convolutions on each window's own samples, since they may normalise over time."""

    def __init__(self, convolutions: nn.Module) -> None:
        super().__init__()
        self.convolutions = convolutions
        #: Each window's, as it goes in and as it comes out.
        self.samples: list[int] = []
        self.frames: list[int] = []

    def forward(self, sounds: Tensor) -> Tensor:
        rows = [
            self.convolutions(own[None, :count])[0].T for own, count in zip(sounds, self.samples, strict=True)
        ]
        self.frames = [len(own) for own in rows]
        return pad_sequence(rows, batch_first=True).mT


class CtcModel:
    def __init__(self, network: Any, extractor: Any) -> None:
        self._network, self._extractor = network, extractor
        config = network.config
        has_other_layers = any(
            getattr(config, name, False) for name in ("add_adapter", "conv_pos_batch_norm")
        )
        self._front = None
        if config.model_type in _MASKED_TYPES and not has_other_layers:
            self._front = network.base_model.feature_extractor = _EachAlone(
                network.base_model.feature_extractor
            )
        self.batching = Batching(network.device, extractor.sampling_rate, is_on=self._front is not None)

    def logits(self, sounds: Sequence[Samples]) -> list[Tensor]:
        """Frames by tokens, in float32 on the device."""
        return self.batching.run(self._logits, sounds)

    @inference()
    def _logits(self, sounds: Sequence[Samples]) -> list[Tensor]:
        network, rate = self._network, self._extractor.sampling_rate
        # The mask also keeps the padding out of each window's normalisation.
        inputs = self._extractor(
            list(sounds), sampling_rate=rate, padding=True, return_attention_mask=True, return_tensors="pt"
        ).to(network.device, network.dtype)
        if self._front:
            self._front.samples = [len(sound) for sound in sounds]
        logits = network(
            inputs[network.main_input_name], attention_mask=inputs["attention_mask"]
        ).logits.float()
        counts = self._front.frames if self._front else [logits.shape[1]]
        return [own[:count] for own, count in zip(logits, counts, strict=True)]
