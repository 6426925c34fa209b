"""The vocoder's building blocks, against torch's own operators."""

import pytest
import torch
from torch.nn import functional

from speechfleet.worker.models.kokoro.convolutions import FastConvolution, PolyphaseConvolution
from speechfleet.worker.models.kokoro.snake import Signal
from speechfleet.worker.models.kokoro.stft import Stft
from speechfleet.worker.models.kokoro.tiles import MAX_SENTENCES, pack

WINDOW = torch.hann_window(20)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("method", [FastConvolution, PolyphaseConvolution])
@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (3, 5), (7, 3), (11, 1), (11, 5)])
def test_convolution_is_torchs(method, taps, dilation):
    weight = noise(8, 8, taps)
    convolution = method(weight, dilation=dilation)
    x = noise(3 * convolution.multiple + convolution.context, 8)
    assert torch.allclose(convolution(x), functional.conv1d(x.T, weight, dilation=dilation).T, atol=2e-4)


def test_stft_is_torchs_without_its_first_column():
    wave = noise(600)
    expected = torch.stft(wave, 20, 5, window=WINDOW, pad_mode="constant", return_complex=True).T[1:]
    found = Stft(wave.device)(wave[:, None])
    assert torch.allclose(found, torch.cat([expected.abs(), expected.angle()], 1), atol=1e-4)


def test_inverse_stft_is_torchs_away_from_the_ends():
    magnitude, phase = noise(2, 121, 11)
    expected = torch.istft(torch.polar(magnitude.exp(), phase).T, 20, 5, window=WINDOW)
    found = Stft(phase.device).inverse(magnitude[1:].exp(), phase[1:])
    assert torch.allclose(found[10:-10], expected[10:-10], atol=1e-5)


def test_sums_of_a_loud_float16_signal_do_not_overflow():
    sums = Signal.of(torch.full((1, 120, 1), 1000, dtype=torch.float16)).sums
    assert sums.tolist() == [pytest.approx([120e3, 120e6])]


def test_sentences_fill_tiles_with_a_gap_between_them_and_a_long_one_goes_alone():
    assert pack([30, 150, 60, 38, 69], 100) == [[1], [4], [2, 3], [0]]
    assert list(map(len, pack([1] * (MAX_SENTENCES + 1), 1000))) == [MAX_SENTENCES, 1]
