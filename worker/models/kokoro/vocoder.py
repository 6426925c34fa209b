"""Kokoro's decoder and iSTFTNet vocoder, from frames to audio. They do nine tenths of Kokoro's arithmetic."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import Convolution, FastConvolution, Upsampling
from speechfleet.worker.models.kokoro.layers import Lengths, StyleBlock, StyleNorm
from speechfleet.worker.models.runtime.padding import round_up

RATE = 24_000
#: The samples in one frame of the duration predictor.
FRAME = 600
_DECODER = "/decoder/decoder"
_GENERATOR = f"{_DECODER}/generator"
#: The STFT's window and hop, in samples.
_WINDOW, _HOP = 20, 5
#: A frame with a lower pitch, in Hz, is unvoiced.
_MIN_PITCH = 10
#: The amplitude of the excitation's harmonics.
_AMPLITUDE = 0.1
#: The amplitude of the excitation's noise, in voiced and unvoiced frames.
_VOICED_NOISE, _UNVOICED_NOISE = 0.003, 0.1 / 3
#: On the CPU a layer works on tiles of this length, so that its data stays in the CPU's cache.
_CPU_TILE_LENGTH = 2000


@dataclass(frozen=True)
class Cores:
    """CPU threads that each run a whole layer on their own slices of time.

    torch's intra-op threads are slower here, since they synchronise after every small operator.
    """

    count: int = 1
    map: Callable[[Callable[[int], Tensor], range], Iterable[Tensor]] = map


@dataclass(frozen=True)
class VocoderBatch:
    style: Tensor
    lengths: Lengths
    cores: Cores


class SnakeLayer:
    """AdaIN, the Snake activation x + sin²(ax) / a, and a convolution whose bias is left to the caller."""

    def __init__(self, checkpoint: Checkpoint, block: str, suffix: str, dilation: int) -> None:
        self._norm = StyleNorm(checkpoint, f"{block}/adain{suffix}")
        self._alpha = checkpoint.tensor(f"{block[1:].replace('/', '.')}.alpha{suffix}").flatten()
        weight, self.bias = checkpoint.layer(f"{block}/convs{suffix}")
        self._convolution = FastConvolution(weight / self._alpha[:, None], dilation=dilation)

    def __call__(
        self, x: Tensor, sums: Tensor, batch: VocoderBatch, out: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Write the layer's result plus `residual` to `out`. Returns `out`'s `Lengths.moments`, and `sums` is `x`'s."""
        scale, shift = (
            each * self._alpha for each in self._norm.scale_and_shift(sums, batch.style, batch.lengths)
        )
        rows, length, channels = x.shape
        context, multiple = self._convolution.context, self._convolution.multiple
        tiles = (
            batch.cores.count * math.ceil(length / batch.cores.count / _CPU_TILE_LENGTH) if x.is_cpu else 1
        )
        size = round_up(length / tiles, multiple)

        def run_tile(start: int) -> Tensor:
            origin, end = start - context // 2, min(start + size, length)
            first, last = max(0, origin), min(length, end + context // 2)
            padded = x.new_empty(rows, round_up(end - start, multiple) + context, channels)
            padded[:, : first - origin] = padded[:, last - origin :] = 0
            y = torch.addcmul(shift, x[:, first:last], scale, out=padded[:, first - origin : last - origin])
            sine = y.sin()
            batch.lengths.zero_padding(y.addcmul_(sine, sine), first)
            y = self._convolution.valid(padded)[:, : end - start]
            written = out[:, start:end]
            if residual is None:
                written.copy_(y)
            else:
                torch.add(y, residual[:, start:end], out=written)
            return batch.lengths.moments(written, start)

        moments = batch.cores.map(torch.inference_mode()(run_tile), range(0, length, size))
        return torch.stack(list(moments)).sum(0)


class SnakeBlock:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._pairs = [
            (
                SnakeLayer(checkpoint, name, f"1.{number}", dilation),
                SnakeLayer(checkpoint, name, f"2.{number}", 1),
            )
            for number, dilation in enumerate((1, 3, 5))
        ]
        # AdaIN cancels any bias before it, so only the biases on the residual path matter. They are added at the end.
        self._bias = sum(second.bias for _, second in self._pairs)

    def __call__(self, x: Tensor, sums: Tensor, batch: VocoderBatch) -> Tensor:
        between, out = x.new_empty(x.shape), x.new_empty(x.shape)
        for first, second in self._pairs:
            sums = second(between, first(x, sums, batch, between), batch, out, x)
            x = out
        return out.add_(self._bias)


class UpsamplingBlock:
    """A block of the vocoder, which upsamples its input and adds the excitation."""

    def __init__(self, checkpoint: Checkpoint, number: int) -> None:
        self._is_last = number == 1
        self._upsampling = Upsampling(*checkpoint.layer(f"{_GENERATOR}/ups.{number}"))
        weights = checkpoint.layer(f"{_GENERATOR}/noise_convs.{number}")
        self._source = Convolution(*weights, stride=1 if self._is_last else 6)
        self._source_block = SnakeBlock(checkpoint, f"{_GENERATOR}/noise_res.{number}")
        self._blocks = [
            SnakeBlock(checkpoint, f"{_GENERATOR}/resblocks.{3 * number + each}") for each in range(3)
        ]

    def __call__(self, x: Tensor, excitation: Tensor, batch: VocoderBatch) -> tuple[Tensor, VocoderBatch]:
        x = self._upsampling(batch.lengths.zero_padding(functional.leaky_relu_(x, 0.1)))
        lengths = batch.lengths.upsampled(self._upsampling.stride, int(self._is_last))
        batch = replace(batch, lengths=lengths)
        if self._is_last:
            # Pad by one step, by reflection, to match the excitation's STFT, which has one more column than hops.
            x = torch.cat([x[:, 1:2], x], 1)
        source = self._source(excitation)
        x = self._source_block(source, lengths.moments(source), batch).add_(x)
        del source
        sums = lengths.moments(x)
        total = self._blocks[0](x, sums, batch)
        for block in self._blocks[1:]:
            total += block(x, sums, batch)
        return total.div_(len(self._blocks)), batch


class FrameDecoder:
    """Decodes each frame's phoneme, pitch and energy into two vectors of features for the vocoder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._curves = [
            Convolution(*checkpoint.layer(f"{_DECODER}/{name}_conv"), stride=2) for name in ("F0", "N")
        ]
        self._text = Convolution(*checkpoint.layer(f"{_DECODER}/asr_res/asr_res.0"))
        self._first = StyleBlock(checkpoint, f"{_DECODER}/encode")
        self._blocks = [StyleBlock(checkpoint, f"{_DECODER}/decode.{number}") for number in range(4)]

    def __call__(self, text: Tensor, pitch: Tensor, energy: Tensor, style: Tensor, frames: Lengths) -> Tensor:
        curves = [shorten(curve) for shorten, curve in zip(self._curves, (pitch, energy), strict=True)]
        x, _ = self._first(torch.cat([text, *curves], 2), style, frames)
        guides = [self._text(text), *curves]
        for block in self._blocks:
            x, _ = block(torch.cat([x, *guides], 2), style, frames)
        return x


class Vocoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        (self._harmonics,) = checkpoint.layer(f"{_GENERATOR}/m_source/l_linear")
        self._offset = checkpoint.tensor("decoder.decoder.generator.m_source.l_linear.bias")
        self._blocks = [UpsamplingBlock(checkpoint, number) for number in range(2)]
        self._last = Convolution(*checkpoint.layer(f"{_GENERATOR}/conv_post"))
        self._window = torch.hann_window(_WINDOW, device=checkpoint.device)
        # The noise has a fixed seed, so that the same text always gives the same audio.
        noise = torch.randn(2**17, generator=torch.Generator().manual_seed(0))
        self._noise = noise.to(checkpoint.device) * self._harmonics.norm()

    def __call__(self, x: Tensor, pitch: Tensor, style: Tensor, frames: Lengths, cores: Cores) -> Tensor:
        excitation = self._excitation(pitch, frames)
        batch = VocoderBatch(style, frames.upsampled(2), cores)
        for block in self._blocks:
            x, batch = block(x, excitation, batch)
        lengths = batch.lengths
        context = self._last.context
        size = 4 * _CPU_TILE_LENGTH
        x = functional.pad(
            lengths.zero_padding(functional.leaky_relu_(x)), (0, 0, context // 2, context // 2)
        )
        tiles = (x[:, at : at + size + context] for at in range(0, max(lengths.sizes), size))
        magnitude, phase = torch.cat(list(map(self._last.valid, tiles)), 1).chunk(2, 2)
        spectrogram = torch.polar(lengths.zero_padding(magnitude.exp()), phase.sin())
        return torch.istft(spectrogram.transpose(1, 2), _WINDOW, _HOP, window=self._window)

    def _excitation(self, pitch: Tensor, frames: Lengths) -> Tensor:
        """The STFT magnitudes and phases of the source signal: harmonics of the pitch, plus noise."""
        pitch = pitch.transpose(1, 2)
        stride = FRAME // 2
        multiples = torch.arange(1, len(self._harmonics) + 1, device=pitch.device)[:, None]
        cycles = functional.interpolate((pitch / RATE).cumsum(2) * stride, scale_factor=stride, mode="linear")
        tone = (self._harmonics.T * _AMPLITUDE @ (cycles.frac() * (2 * math.pi * multiples)).sin())[:, 0]
        noise = self._noise.repeat(tone.shape[1] // len(self._noise) + 1)[: tone.shape[1]]
        is_voiced = (pitch[:, 0] > _MIN_PITCH).repeat_interleave(stride, 1)
        wave = (
            torch.where(is_voiced, tone + _VOICED_NOISE * noise, _UNVOICED_NOISE * noise)
            .add_(self._offset)
            .tanh_()
        )
        spectrogram = torch.stft(wave, _WINDOW, _HOP, window=self._window, return_complex=True).transpose(
            1, 2
        )
        return frames.upsampled(FRAME // _HOP, 1).zero_padding(
            torch.cat([spectrogram.abs(), spectrogram.angle()], 2)
        )
