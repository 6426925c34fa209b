"""Kokoro's iSTFTNet vocoder, from a tile of frames to audio.

Signals are in the vocoder's precision, but the excitation, AdaIN's statistics and the inverse STFT are always in
float32. Nothing here waits for the device, so that a CUDA graph can record it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import Convolution, PolyphaseConvolution, Upsampling
from speechfleet.worker.models.kokoro.excitation import Excitation
from speechfleet.worker.models.kokoro.snake import Arithmetic, Cores, Signal, SnakeBlock
from speechfleet.worker.models.kokoro.stft import BINS, Stft
from speechfleet.worker.models.kokoro.tiles import Layout, Tile
from speechfleet.worker.models.runtime.compiled import Compiling
from speechfleet.worker.models.runtime.padding import round_up

_GENERATOR = "/decoder/decoder/generator"
#: For each block, its output's steps in a frame, and its channels.
_SHAPES = ((20, 256), (120, 128))
#: For each block, the stride and the padding of the convolution that takes the excitation to the block's rate. The
#: padding is uneven because `Stft` has no column at sample zero.
_SOURCE_STEPS = ((6, (4, 2)), (1, (0, 0)))
#: cuBLAS's fastest half-precision kernels need a matrix's width to be a multiple of this.
_ALIGNED_CHANNELS = 8


class UpsamplingBlock:
    """A block of the vocoder, which upsamples its input and adds the excitation."""

    def __init__(self, checkpoint: Checkpoint, number: int, arithmetic: Arithmetic) -> None:
        precision = arithmetic.precision
        self._upsampling = Upsampling(*checkpoint.layer(f"{_GENERATOR}/ups.{number}", precision))
        stride, self._source_padding = _SOURCE_STEPS[number]
        self._source = Convolution(
            *checkpoint.layer(f"{_GENERATOR}/noise_convs.{number}", precision), stride=stride
        )
        self._source_block = SnakeBlock(checkpoint, f"{_GENERATOR}/noise_res.{number}", arithmetic)
        self._blocks = [
            SnakeBlock(checkpoint, f"{_GENERATOR}/resblocks.{3 * number + each}", arithmetic)
            for each in range(3)
        ]

    def __call__(self, x: Tensor, excitation: Tensor, layout: Layout, cores: Cores) -> Tensor:
        source = Signal.of(layout.by_frame(self._source(excitation, self._source_padding)))
        mixed = self._source_block(source, layout, cores)
        del source
        mixed += self._upsampling(layout.zero_gaps(functional.leaky_relu(x, 0.1)))
        signal = Signal.of(layout.by_frame(mixed))
        total = self._blocks[0](signal, layout, cores)
        for block in self._blocks[1:]:
            total += block(signal, layout, cores)
        return total.div_(len(self._blocks))


class SpectrumHead:
    """The last convolution, which gives each STFT column's log magnitudes, and values whose sines are its phases."""

    def __init__(self, checkpoint: Checkpoint, precision: torch.dtype) -> None:
        weight, self._bias = checkpoint.layer(f"{_GENERATOR}/conv_post")
        unused = -len(weight) % _ALIGNED_CHANNELS
        self._convolution = PolyphaseConvolution(
            functional.pad(weight, (0, 0, 0, 0, 0, unused)).to(precision)
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        reach = self._convolution.context // 2
        extra = round_up(len(x), self._convolution.multiple) - len(x)
        y = self._convolution(functional.pad(x, (0, 0, reach, reach + extra)))
        log_magnitude, phase = (y[: len(x), : 2 * BINS].float() + self._bias).chunk(2, 1)
        return log_magnitude, phase


class Vocoder:
    def __init__(
        self, checkpoint: Checkpoint, precision: torch.dtype, compiling: Compiling | None = None
    ) -> None:
        self._precision = precision
        self._excitation = Excitation(checkpoint)
        self._stft = Stft(checkpoint.device)
        self._arithmetic = [Arithmetic(*shape, precision, compiling) for shape in _SHAPES]
        self._blocks = [UpsamplingBlock(checkpoint, *each) for each in enumerate(self._arithmetic)]
        self._head = SpectrumHead(checkpoint, precision)

    def adopt_builds(self) -> bool:
        """Switch to the compiled functions that have become ready. True if any has."""
        adopted = [each.activate.adopt() for each in self._arithmetic]
        return any(adopted)

    def __call__(self, tile: Tile, cores: Cores) -> Tensor:
        """The tile's samples, as [frames, FRAME]."""
        layout = Layout(tile)
        wave = layout.zero_gaps(self._excitation(tile))
        excitation = layout.zero_gaps(self._stft(wave).to(self._precision))
        x = tile.features.flatten(0, 1).to(self._precision)
        for block in self._blocks:
            x = block(x, excitation, layout, cores)
        log_magnitude, phase = self._head(layout.zero_gaps(functional.leaky_relu_(x)))
        return layout.by_frame(self._stft.inverse(layout.zero_gaps(log_magnitude.exp()), phase.sin()))
