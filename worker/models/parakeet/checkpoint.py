"""Reading a Parakeet TDT model in the layout that transformers saves."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from speechfleet.contract.errors import FleetError, explain
from speechfleet.worker.audio.mel import mel_filters
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.models.runtime.weights import SavedModel

Activation = Literal["relu", "silu", "swish", "gelu", "tanh"]
#: Added to a mel band's power before taking its logarithm.
LOG_GUARD = 2.0**-24
#: Added to a mel band's standard deviation before dividing by it.
DEVIATION_GUARD = 1e-5
BATCH_NORM_GUARD = 1e-5


class EncoderShape(BaseModel):
    """The encoder's config. The defaults match those of transformers, which may leave default values out of a file."""

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    intermediate_size: int = 4096
    hidden_act: Activation = "silu"
    subsampler_hidden_act: Activation = "relu"
    num_mel_bins: int = 80
    subsampling_factor: int = 8
    subsampling_conv_channels: int = 256
    subsampling_conv_kernel_size: int = 3
    subsampling_conv_stride: int = 2
    scale_input: bool = True

    @property
    def convolutions(self) -> int:
        """The number of strided convolutions in the subsampling."""
        return int(math.log2(self.subsampling_factor))

    @property
    def stride(self) -> int:
        """The number of spectrogram frames in one encoder frame."""
        return int(self.subsampling_conv_stride**self.convolutions)


class Shape(BaseModel):
    encoder: EncoderShape = Field(default=EncoderShape(), alias="encoder_config")
    #: The number of tokens, including the blank.
    vocab_size: int = 8193
    blank_token_id: int = 8192
    decoder_hidden_size: int = 640
    num_decoder_layers: int = 2
    hidden_act: Activation = "relu"
    #: The durations that the model can predict, as the number of frames to advance by.
    durations: list[int] = [0, 1, 2, 3, 4]
    max_symbols_per_step: int = 10

    @property
    def state_size(self) -> int:
        """The length of the LSTM's flat state: each layer's hidden state, followed by its cell state."""
        return 2 * self.num_decoder_layers * self.decoder_hidden_size


class FeatureShape(BaseModel):
    sampling_rate: Literal[16_000] = 16_000
    hop_length: int = 160
    n_fft: int = 512
    win_length: int = 400
    preemphasis: float | None = 0.97


class Checkpoint(SavedModel):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        config = self.json("config.json")
        if config.get("model_type") != "parakeet_tdt":
            raise FleetError(
                "load_failed",
                f"{folder} is not a Parakeet TDT model as transformers saves it. "
                'For another speech model, set kind = "transformers".',
            )
        features = self.json("processor_config.json").get("feature_extractor")
        try:
            self.shape = Shape.model_validate(config)
            self.features = FeatureShape.model_validate(features or self.json("preprocessor_config.json"))
        except ValidationError as error:
            raise FleetError("load_failed", f"The model in {folder} can't be run: {explain(error)}") from None

    @property
    def frame_seconds(self) -> float:
        return self.features.hop_length * self.shape.encoder.stride / RATE

    def frames_in(self, samples: int) -> int:
        """The number of encoder frames for a window of this many samples."""
        return math.ceil(samples // self.features.hop_length / self.shape.encoder.stride)

    def mel_filters(self) -> Samples:
        """The mel filterbank, as [bands, frequencies]."""
        return mel_filters(self.shape.encoder.num_mel_bins, self.features.n_fft)

    def taper(self) -> Samples:
        """A Hann window, centred and padded with zeros to the FFT's length."""
        spare = self.features.n_fft - self.features.win_length
        hann = np.hanning(self.features.win_length)
        return np.pad(hann, (spare // 2, spare - spare // 2)).astype(np.float32)
