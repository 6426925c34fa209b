"""From frames to sound. This is nine tenths of Kokoro's arithmetic."""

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

RATE, FRAME = 24_000, 600
_DECODER = "/decoder/decoder"
_GENERATOR = f"{_DECODER}/generator"
_WINDOW, _HOP = 20, 5
#: The excitation: its lowest pitch, its harmonics' amplitude, and its noise where it has a pitch and where not.
_MIN_PITCH, _AMPLITUDE, _VOICED_NOISE, _UNVOICED_NOISE = 10, 0.1, 0.003, 0.1 / 3
#: On the CPU a layer takes this many steps at a time, so that what it works on stays in the cache.
_HOST_STEPS = 2000


@dataclass(frozen=True)
class Cores:
    """Each takes whole runs of a layer. torch would share out every small operator, and wait after each."""

    count: int = 1
    map: Callable[[Callable[[int], Tensor], range], Iterable[Tensor]] = map


@dataclass(frozen=True)
class Batch:
    style: Tensor
    lengths: Lengths
    cores: Cores


class SnakeLayer:
    """Normalisation, the activation x + sin²(ax) / a, and a convolution less its bias."""

    def __init__(self, checkpoint: Checkpoint, block: str, place: str, dilation: int) -> None:
        self._norm = StyleNorm(checkpoint, f"{block}/adain{place}")
        self._alpha = checkpoint.tensor(f"{block[1:].replace('/', '.')}.alpha{place}").flatten()
        weight, self.bias = checkpoint.layer(f"{block}/convs{place}")
        self._convolution = FastConvolution(weight / self._alpha[:, None], dilation=dilation)

    def __call__(
        self, x: Tensor, sums: Tensor, batch: Batch, out: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        """`sums` are the moments of `x`. It writes its result plus `onto` to `out`, and returns that one's moments."""
        scale, shift = (each * self._alpha for each in self._norm.terms(sums, batch.style, batch.lengths))
        (rows, steps, channels), clear = x.shape, batch.lengths.clear
        reach, multiple = self._convolution.reach, self._convolution.multiple
        runs = batch.cores.count * math.ceil(steps / batch.cores.count / _HOST_STEPS) if x.is_cpu else 1
        size = round_up(steps / runs, multiple)

        def run(start: int) -> Tensor:
            origin, end = start - reach // 2, min(start + size, steps)
            first, last = max(0, origin), min(steps, end + reach // 2)
            padded = x.new_empty(rows, math.ceil((end - start) / multiple) * multiple + reach, channels)
            padded[:, : first - origin] = padded[:, last - origin :] = 0
            y = torch.addcmul(shift, x[:, first:last], scale, out=padded[:, first - origin : last - origin])
            clear(y.addcmul_(sine := y.sin(), sine), first)
            y, written = self._convolution.valid(padded)[:, : end - start], out[:, start:end]
            written.copy_(y) if onto is None else torch.add(y, onto[:, start:end], out=written)
            return batch.lengths.moments(written, start)

        return torch.stack(list(batch.cores.map(torch.inference_mode()(run), range(0, steps, size)))).sum(0)


class SnakeBlock:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._pairs = [
            (
                SnakeLayer(checkpoint, name, f"1.{number}", dilation),
                SnakeLayer(checkpoint, name, f"2.{number}", 1),
            )
            for number, dilation in enumerate((1, 3, 5))
        ]
        # Normalisation undoes a bias, so only those that reach the output count.
        self._bias = sum(second.bias for _, second in self._pairs)

    def __call__(self, x: Tensor, sums: Tensor, batch: Batch) -> Tensor:
        between, out = x.new_empty(x.shape), x.new_empty(x.shape)
        for first, second in self._pairs:
            sums = second(between, first(x, sums, batch, between), batch, out, x)
            x = out
        return out.add_(self._bias)


class Stage:
    """It raises the rate, and mixes the excitation in."""

    def __init__(self, checkpoint: Checkpoint, number: int) -> None:
        self._is_last = number == 1
        self._upsampling = Upsampling(*checkpoint.layer(f"{_GENERATOR}/ups.{number}"))
        weights = checkpoint.layer(f"{_GENERATOR}/noise_convs.{number}")
        self._source = Convolution(*weights, stride=1 if self._is_last else 6)
        self._source_block = SnakeBlock(checkpoint, f"{_GENERATOR}/noise_res.{number}")
        self._blocks = [
            SnakeBlock(checkpoint, f"{_GENERATOR}/resblocks.{3 * number + each}") for each in range(3)
        ]

    def __call__(self, x: Tensor, excitation: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        x = self._upsampling(batch.lengths.clear(functional.leaky_relu_(x, 0.1)))
        batch = replace(
            batch, lengths=(lengths := batch.lengths.times(self._upsampling.stride, int(self._is_last)))
        )
        if self._is_last:
            x = torch.cat([x[:, 1:2], x], 1)  # A spectrogram has one step more.
        source = self._source(excitation)
        x = self._source_block(source, lengths.moments(source), batch).add_(x)
        del source
        sums = lengths.moments(x)
        total = self._blocks[0](x, sums, batch)
        for block in self._blocks[1:]:
            total += block(x, sums, batch)
        return total.div_(len(self._blocks)), batch


class Decoder:
    """From each frame's phoneme, pitch and energy to the vocoder's features, twice for each frame."""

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
        self._stages = [Stage(checkpoint, number) for number in range(2)]
        self._last = Convolution(*checkpoint.layer(f"{_GENERATOR}/conv_post"))
        self._taper = torch.hann_window(_WINDOW, device=checkpoint.device)
        # Always the same noise, so that a text always sounds the same.
        noise = torch.randn(2**17, generator=torch.Generator().manual_seed(0))
        self._noise = noise.to(checkpoint.device) * self._harmonics.norm()

    def __call__(self, x: Tensor, pitch: Tensor, style: Tensor, frames: Lengths, cores: Cores) -> Tensor:
        excitation, batch = self._excitation(pitch, frames), Batch(style, frames.times(2), cores)
        for stage in self._stages:
            x, batch = stage(x, excitation, batch)
        lengths, reach, size = batch.lengths, self._last.reach, 4 * _HOST_STEPS
        x = functional.pad(lengths.clear(functional.leaky_relu_(x)), (0, 0, reach // 2, reach // 2))
        runs = (x[:, at : at + size + reach] for at in range(0, max(lengths.steps), size))
        magnitude, phase = torch.cat(list(map(self._last.valid, runs)), 1).chunk(2, 2)
        spectrogram = torch.polar(lengths.clear(magnitude.exp()), phase.sin())
        return torch.istft(spectrogram.transpose(1, 2), _WINDOW, _HOP, window=self._taper)

    def _excitation(self, pitch: Tensor, frames: Lengths) -> Tensor:
        """The magnitudes and phases of a tone that follows the pitch, with noise."""
        pitch, step = pitch.transpose(1, 2), FRAME // 2
        orders = torch.arange(1, len(self._harmonics) + 1, device=pitch.device)[:, None]
        turns = functional.interpolate((pitch / RATE).cumsum(2) * step, scale_factor=step, mode="linear")
        tone = (self._harmonics.T * _AMPLITUDE @ (turns.frac() * (2 * math.pi * orders)).sin())[:, 0]
        noise = self._noise.repeat(tone.shape[1] // len(self._noise) + 1)[: tone.shape[1]]
        is_voiced = (pitch[:, 0] > _MIN_PITCH).repeat_interleave(step, 1)
        wave = (
            torch.where(is_voiced, tone + _VOICED_NOISE * noise, _UNVOICED_NOISE * noise)
            .add_(self._offset)
            .tanh_()
        )
        spectrogram = torch.stft(wave, _WINDOW, _HOP, window=self._taper, return_complex=True).transpose(1, 2)
        return frames.times(FRAME // _HOP, 1).clear(torch.cat([spectrogram.abs(), spectrogram.angle()], 2))
