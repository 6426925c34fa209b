"""Kokoro's half-precision path and its CUDA graphs, against the eager float32 path, with the real weights."""

import json

import numpy as np
import pytest
import torch

from rig.graphs import fake_graphs
from rig.half import quick_float16
from rig.kokoro import MODEL, kokoro_voices
from speechfleet.worker.models.kokoro import phonemes, precision, tiled_vocoder
from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import PolyphaseConvolution
from speechfleet.worker.models.kokoro.files import read_styles
from speechfleet.worker.models.kokoro.frames import FEATURES, FRAME, Frames
from speechfleet.worker.models.kokoro.network import KokoroNetwork, Prompt
from speechfleet.worker.models.kokoro.precision import choose_precision, open_network, spectral_distance
from speechfleet.worker.models.kokoro.snake import Arithmetic, Cores, Signal, SnakeBlock
from speechfleet.worker.models.kokoro.tiles import Layout, lay_out
from speechfleet.worker.models.kokoro.vocoder import Vocoder
from speechfleet.worker.models.runtime.compiled import Compiling
from speechfleet.worker.models.runtime.hub import model_file


def file_of(name):
    return model_file(MODEL, name, None, lambda *_: None)


def checkpoint_on(device):
    return Checkpoint(file_of("onnx/model.onnx"), torch.device(device))


@pytest.fixture(scope="module")
def checkpoint():
    return checkpoint_on("cpu")


@pytest.fixture(scope="module")
def prompts():
    vocabulary = json.loads(file_of("tokenizer.json").read_bytes())["model"]["vocab"]

    def prompt(text, voice):
        tokens = [vocabulary[each] for each in phonemes.from_text("en-us", text)]
        return Prompt(tokens, read_styles(kokoro_voices() / f"{voice}.bin")[len(tokens) - 1])

    return [prompt("So", "af_heart"), prompt("Pick it.", "bm_george"), prompt("No.", "am_michael")]


@pytest.fixture(scope="module")
def expected(checkpoint, prompts):
    """Each prompt's audio and edges, made alone in float32."""
    network = KokoroNetwork(checkpoint, torch.float32, 1)
    return [network([prompt])[0] for prompt in prompts]


@pytest.fixture(autouse=True)
def _float16():
    with quick_float16():
        yield


def distances(found, expected):
    return [spectral_distance(ours, theirs) for (ours, _), (theirs, _) in zip(found, expected, strict=True)]


@pytest.mark.parametrize(
    ("capability", "chosen"), [(0, torch.float32), (6, torch.float32), (9, torch.float16)]
)
def test_float16_is_the_default_only_with_tensor_cores(monkeypatch, capability, chosen):
    monkeypatch.setattr(precision, "capability", lambda _: capability)
    assert choose_precision("auto", torch.device("cpu")) == chosen


def test_batch_in_float16_sounds_as_each_sentence_does_alone_in_float32(checkpoint, prompts, expected):
    network = open_network(checkpoint, "float16", 2, prompts[0])
    found = network(prompts, 1000)
    assert network.precision == torch.float16
    assert max(distances(found, expected)) < 0.01
    assert [edges for _, edges in found] == [edges for _, edges in expected]


@pytest.mark.parametrize(("gain", "reason"), [(0.5, "spectral distance"), (1e5, "overflowed")])
def test_precision_that_sounds_wrong_falls_back_to_float32(
    checkpoint, prompts, monkeypatch, caplog, gain, reason
):
    convolve = PolyphaseConvolution.__call__

    def faulty(self, x):
        return convolve(self, x) * (gain if x.dtype == torch.float16 else 1)

    monkeypatch.setattr(PolyphaseConvolution, "__call__", faulty)
    assert open_network(checkpoint, "float16", 1, prompts[0]).precision == torch.float32
    assert reason in caplog.text


def test_replayed_graph_speaks_other_sentences_than_it_recorded(checkpoint, prompts, expected, monkeypatch):
    recorder = fake_graphs(monkeypatch)
    monkeypatch.setattr(tiled_vocoder, "TILE_FRAMES", (36,))
    network = KokoroNetwork(checkpoint, torch.float16, 1)
    network.record_graphs(prompts[0])
    found = network(prompts[1:], 1000)
    assert recorder.recorded == [(36,)]
    assert max(distances(found, expected[1:])) < 0.01


def frames_of(features):
    count = len(features)
    return Frames(features, np.ones((count, 2), np.float32), np.ones(count), np.ones(128, np.float32))


class Amplifier:
    """A vocoder that only scales its features, and whose build has another gain."""

    gain = next_gain = 1

    def adopt_builds(self):
        has_changed, self.gain = self.gain != self.next_gain, self.next_gain
        return has_changed

    def __call__(self, tile, _):
        return tile.features.flatten(1)[:, :FRAME] * self.gain


def test_graphs_serve_any_mix_of_lengths_and_are_recorded_again_for_a_build(monkeypatch):
    recorder = fake_graphs(monkeypatch)
    monkeypatch.setattr(tiled_vocoder, "TILE_FRAMES", (8, 32))
    sentences = [frames_of(torch.rand(count, 2, FEATURES)) for count in (5, 20, 40, 10, 30)]
    tiled = tiled_vocoder.TiledVocoder(amplifier := Amplifier(), torch.device("cpu"), 1)
    tiled.record_graphs(sentences[0])
    for gain in (1, 1, 2):
        amplifier.next_gain = gain
        for found, sentence in zip(tiled(sentences), sentences, strict=True):
            assert np.array_equal(found, gain * sentence.features.flatten(1)[:, :FRAME].numpy())
    assert recorder.recorded == [(32,), (8,), (32,), (8,)]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@torch.inference_mode()
def test_compiled_activation_serves_every_layer_of_a_block(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    checkpoint = checkpoint_on(device)
    compiled = Arithmetic(20, 256, torch.float16, Compiling(tmp_path, checkpoint.device, is_awaited=True))
    compiled.activate._function = None  # A call that the build refuses now fails.
    layout = Layout(lay_out([frames_of(torch.zeros(9, 2, FEATURES, device=device))], 12))
    x = Signal.of(torch.randn(12, 20, 256, device=device).half())
    found, expected = (
        SnakeBlock(checkpoint, "/decoder/decoder/generator/resblocks.2", each)(x, layout, Cores()).float()
        for each in (compiled, Arithmetic(20, 256, torch.float16, None))
    )
    assert (found - expected).norm() / expected.norm() < 0.01


def test_vocoder_runs_on_the_meta_device():
    """Meta tensors have no values, so anything that a CUDA graph forbids (a sync, a data-dependent shape) raises."""
    sentence = frames_of(torch.empty(50, 2, FEATURES, device="meta"))
    audio = Vocoder(checkpoint_on("meta"), torch.float16)(lay_out([sentence, sentence], 128), Cores())
    assert (audio.shape, audio.dtype) == ((128, FRAME), torch.float32)


@pytest.mark.cuda
def test_gpu_runs_in_float16_with_graphs_of_every_length(prompts, expected, caplog):
    network = open_network(checkpoint_on("cuda:0"), "auto", 1, prompts[0])
    for copies in (1, 2, 4, 8, 40, 1):
        assert max(distances(network(prompts * copies, 10_000), expected * copies)) < 0.05
    assert caplog.text == ""
