"""Running a transformers CTC model on a batch of windows, so that padding doesn't change any window's result."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.pretrained import Batching
from speechfleet.worker.models.runtime.torch_layers import inference

#: Model types that can be batched, since their attention mask hides padding from every layer but the convolutional
#: feature extractor, which `_UnpaddedExtractor` handles.
_MASKED_TYPES = ("hubert", "unispeech", "unispeech-sat", "wav2vec2", "wavlm")


class _UnpaddedExtractor(nn.Module):  # type: ignore[misc]
    """Runs the feature extractor on each window unpadded, since padding would skew its normalisation over time."""

    def __init__(self, convolutions: nn.Module) -> None:
        super().__init__()
        self.convolutions = convolutions
        #: The windows' lengths: in samples going in, and in frames coming out.
        self.samples: list[int] = []
        self.frames: list[int] = []

    def forward(self, windows: Tensor) -> Tensor:
        rows = [
            self.convolutions(row[None, :count])[0].T
            for row, count in zip(windows, self.samples, strict=True)
        ]
        self.frames = [len(row) for row in rows]
        return pad_sequence(rows, batch_first=True).mT


class CtcModel:
    def __init__(self, network: Any, extractor: Any) -> None:
        self._network = network
        self._extractor = extractor
        config = network.config
        has_other_layers = any(
            getattr(config, name, False) for name in ("add_adapter", "conv_pos_batch_norm")
        )
        self._unpadded = None
        if config.model_type in _MASKED_TYPES and not has_other_layers:
            self._unpadded = _UnpaddedExtractor(network.base_model.feature_extractor)
            network.base_model.feature_extractor = self._unpadded
        self.batching = Batching(network.device, extractor.sampling_rate, is_on=self._unpadded is not None)

    def logits(self, windows: Sequence[Samples]) -> list[Tensor]:
        """The logits of each window as [frames, tokens], in float32 on the device."""
        return self.batching.run(self._logits, windows)

    @inference()
    def _logits(self, windows: Sequence[Samples]) -> list[Tensor]:
        network = self._network
        rate = self._extractor.sampling_rate
        # The attention mask also keeps the padding out of each window's normalisation.
        inputs = self._extractor(
            list(windows), sampling_rate=rate, padding=True, return_attention_mask=True, return_tensors="pt"
        ).to(network.device, network.dtype)
        if self._unpadded:
            self._unpadded.samples = [len(window) for window in windows]
        outputs = network(inputs[network.main_input_name], attention_mask=inputs["attention_mask"])
        logits = outputs.logits.float()
        counts = self._unpadded.frames if self._unpadded else [logits.shape[1]]
        return [row[:count] for row, count in zip(logits, counts, strict=True)]
