"""The engines against transformers' own Parakeet, on random weights."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from rig import ROOT
from rig.graphs import addresses, fake_graphs
from rig.parakeet import searched, tiny_parakeet
from rig.units import load
from speechfleet.contract import FleetError
from speechfleet.contract.kinds import ParakeetSettings
from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import Favouring, read_tokens
from speechfleet.worker.models.parakeet.keyword_trie import keyword_trie
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow
from speechfleet.worker.models.parakeet.torch_engine import TorchEngine
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.runtime.budget import group_by_length

SHAPES = {
    "usual": {},
    "other": {
        "encoder": {
            "attention_bias": False,
            "convolution_bias": False,
            "num_mel_bins": 80,
            "scale_input": True,
            "subsampling_factor": 4,
            "conv_kernel_size": 5,
        },
        "num_decoder_layers": 1,
    },
}
ON_GPU = pytest.param("torch", "cuda:0", marks=pytest.mark.cuda)
ENGINES = pytest.mark.parametrize(
    ("engine", "device"), [("onnxruntime", "cpu"), ("torch", "cpu"), ("mlx", "cpu"), ON_GPU]
)


@pytest.fixture(scope="module", params=SHAPES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parakeet")
    return folder, tiny_parakeet(folder, **SHAPES[request.param])


def noises():
    """Four windows of noise that swells and fades. Two are near enough in length to share a padded batch."""
    random = np.random.default_rng(0)
    return [
        np.float32(random.normal(0, 0.1, count) * (1.1 + np.sin(np.arange(count) / 900)))
        for count in (40_000, 7_001, 38_700, 400_000)
    ]


def opened(folder, engine, device="cpu", **settings):
    return load(folder, "parakeet", device, folder / "cache", engine=engine, **settings)


def features(folder, samples):
    extractor = transformers.ParakeetFeatureExtractor.from_pretrained(folder)
    return extractor(samples, sampling_rate=16_000, return_tensors="pt")


def as_array(encoded):
    return encoded if isinstance(encoded, np.ndarray) else encoded.cpu().numpy()


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@ENGINES
def test_batch_is_encoded_as_transformers_encodes_each_window_alone(saved, engine, device):
    folder, model = saved
    is_exact = engine != "onnxruntime" and device == "cpu"
    for samples, found in zip(noises(), opened(folder, engine, device).engine.encode(noises()), strict=True):
        with torch.inference_mode():
            encoded = model.get_audio_features(**features(folder, samples))
        expected = encoded.pooler_output[encoded.attention_mask.bool()].numpy()
        assert distance(as_array(found), expected) < (1e-3 if is_exact else 0.06)


@ENGINES
def test_search_gives_the_probabilities_of_transformers(saved, engine, device):
    folder, model = saved
    running = opened(folder, engine, device).engine
    (frames,) = running.encode(noises()[:1])
    found = read_tokens(running.search([frames])[0])
    with torch.inference_mode():
        predicted = model.decoder(
            torch.tensor([[model.config.blank_token_id, *(each.id for each in found[:-1])]])
        )
        logits = model.joint(predicted[0], torch.tensor(as_array(frames)[[each.frame for each in found]]))
    expected = logits[:, : model.config.vocab_size].softmax(1)[range(len(found)), [each.id for each in found]]
    assert len(found) > 2
    assert [each.probability for each in found] == pytest.approx(expected.tolist(), rel=0.05)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_torch_engine_writes_the_tokens_and_durations_of_transformers(tmp_path):
    # With a duration of zero, transformers would let a random model write for ever.
    model = tiny_parakeet(tmp_path)
    model.joint.head.bias.data[model.config.vocab_size] = -100
    model.save_pretrained(tmp_path)
    engine = opened(tmp_path, "torch").engine
    for samples, found in zip(noises()[:3], engine.search(engine.encode(noises()[:3])), strict=True):
        made = model.generate(**features(tmp_path, samples), return_dict_in_generate=True)
        steps = zip(
            made.sequences[0], made.durations[0].cumsum(0) - made.durations[0], made.durations[0], strict=True
        )
        expected = [tuple(map(int, step)) for step in steps if step[0] != model.config.blank_token_id]
        assert [(each.id, each.frame, each.duration) for each in read_tokens(found)] == expected != []


@ENGINES
def test_model_that_never_moves_on_is_made_to(tmp_path, engine, device):
    model = tiny_parakeet(tmp_path, max_symbols_per_step=3, durations=[0, 2])
    model.joint.head.bias.data[[7, model.config.vocab_size]] = 100
    model.save_pretrained(tmp_path)
    running = opened(tmp_path, engine, device).engine
    (found,) = running.search(running.encode(noises()[1:2]))
    assert [(each.id, each.frame) for each in read_tokens(found)] == [
        (7, frame) for frame in range(6) for _ in range(3)
    ]


@pytest.mark.parametrize("engine", ["onnxruntime", "torch", "mlx"])
def test_neighbours_and_keywords_that_never_come_change_no_token(saved, engine):
    unit = opened(saved[0], engine)

    def tokens(windows, keywords=()):
        found = map(
            read_tokens, unit.run([PreparedWindow.of(each, keywords).model_input for each in windows])
        )
        return [[(token.id, token.frame, token.duration) for token in each] for each in found]

    together = tokens(noises()[:3])
    assert all(together)
    assert together == [tokens([each])[0] for each in noises()[:3]] == tokens(noises()[:3], ("é",))


def test_bfloat16_stays_near_float32(saved):
    expected = opened(saved[0], "torch").engine.encode(noises()[:3])
    found = opened(saved[0], "torch", precision="bfloat16").engine.encode(noises()[:3])
    assert 1e-3 < distance(torch.cat(found), torch.cat(expected)) < 0.06


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_compiled_float8_engine_stays_near_the_eager_one(tmp_path):
    """It runs in a new process, as in a worker, since other tests import torch's compiler with `bmm` patched."""
    tiny_parakeet(tmp_path)
    (tmp_path / "windows.pickle").write_bytes(pickle.dumps([noises()[0], noises()[2]]))
    command = [sys.executable, "-P", "-m", "rig.compiled_parakeet", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, check=True)
    (encoded, tokens), (eager_encoded, eager_tokens) = pickle.loads(
        (tmp_path / "outputs.pickle").read_bytes()
    )
    assert 1e-3 < distance(encoded, eager_encoded) < 0.15
    assert tokens == eager_tokens


def test_torch_decode_steps_and_encoder_run_on_the_meta_device(saved):
    """Meta tensors have no values, so anything that a CUDA graph forbids (a sync, a data-dependent shape) raises."""
    checkpoint = Checkpoint(saved[0])
    context = LoadContext("meta", "torch", 1, saved[0], print, awaits_compiling=True)
    engine = TorchEngine(
        checkpoint, Vocabulary(checkpoint), ParakeetSettings(kind="parakeet", model="tiny"), context
    )
    for search in (engine.greedy, engine.favouring):
        before = dict(vars(search))
        with torch.inference_mode():
            search.decode_steps(8)
        assert [name for name, each in vars(search).items() if each is not before[name]] == []
    assert all(each.is_meta for each in engine.encode(noises()))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def replaying(request, saved, monkeypatch):
    """A unit that replays graphs, an engine that records none, and their device."""
    options = {"device": (device := request.param), "compile": False, "awaits_compiling": True}
    eager = opened(saved[0], "torch", **options).engine
    eager.greedy.graphs._recorder = eager.favouring.graphs._recorder = eager.encoder.graphs._recorder = None
    if device == "cpu":
        fake_graphs(monkeypatch)
    return opened(saved[0], "torch", **options), eager, device


def test_replayed_graphs_write_the_eager_tokens_in_every_bucket(replaying):
    unit, eager, _ = replaying
    engine = unit.engine
    encoded, before = engine.encode(noises()[:3]), addresses(engine.greedy, engine.favouring)
    for windows in (encoded, encoded[::-1] * 4, encoded[1:2] * 520):
        assert searched(engine, unit, windows) == searched(eager, unit, windows)
    assert (engine.greedy.graphs.is_on, engine.favouring.graphs.is_on) == (True, True)
    assert addresses(engine.greedy, engine.favouring) == before


def test_keywords_too_many_for_the_devices_room_get_more(saved, monkeypatch):
    roomy = opened(saved[0], "torch")
    encoded = roomy.engine.encode(noises()[:3])
    expected = searched(roomy.engine, roomy, encoded)
    monkeypatch.setattr("speechfleet.worker.models.parakeet.torch_keywords._FIRST_TRIE_ROOM", 8)
    fake_graphs(monkeypatch)
    engine = opened(saved[0], "torch").engine
    engine.search_keywords(encoded, [Favouring(keyword_trie({" a": [30]}, ["a"]))] * 3)
    assert searched(engine, roomy, encoded) == expected
    assert expected[:3] != expected[3:]


def test_replayed_tiles_encode_as_each_window_alone_does(replaying):
    unit, eager, device = replaying
    engine = unit.engine
    before, speech = addresses(engine.encoder), np.tile(noises()[0], 20)
    # The cases: a tile, the same tile with fewer rows, several tiles, and rows of unequal length in one tile.
    for seconds in ([2] * 9, [2, 1.9], [30, 29, 26] * 7, [5, 4.9, 3.9, 0.25]):
        windows = [speech[at * 900 :][: round(each * 16_000)] for at, each in enumerate(seconds)]
        for found, window in zip(engine.encode(windows), windows, strict=True):
            assert distance(*map(as_array, (found, *eager.encode([window])))) < (
                1e-4 if device == "cpu" else 0.05
            )
    assert len(engine.encoder.graphs._replays) > 2
    assert (engine.encoder.graphs.is_on, addresses(engine.encoder)) == (True, before)


def test_groups_hold_similar_lengths_within_their_room():
    assert list(group_by_length([10, 50, 49, 9, 48, 200], max_total=100, max_padding=0.1)) == [
        [5],
        [1, 2],
        [4],
        [0, 3],
    ]


def test_other_model_is_refused_with_the_kind_to_use(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "parakeet_ctc"}')
    for name in ("pytorch_model.bin", "tokenizer.json"):
        (tmp_path / name).touch()
    with pytest.raises(FleetError, match='not a Parakeet TDT model.*kind = "transformers"'):
        opened(tmp_path, "auto")
