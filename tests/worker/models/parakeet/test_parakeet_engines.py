"""The engines against transformers' own Parakeet, on random weights."""

import numpy as np
import pytest
import torch
import transformers

from rig.graphs import addresses, fake_graphs
from rig.parakeet import tiny_parakeet
from rig.units import load
from speechfleet.contract import FleetError
from speechfleet.worker.models.parakeet.checkpoint import Checkpoint
from speechfleet.worker.models.parakeet.engine import read_tokens
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow
from speechfleet.worker.models.parakeet.torch_engine import TorchEngine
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


def opened(folder, engine, device="cpu"):
    return load(folder, "parakeet", device, folder / "cache", engine=engine)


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
def test_decode_step_gives_the_logits_of_transformers(saved, engine, device):
    folder, model = saved
    running = opened(folder, engine, device).engine
    (frames,), tokens = running.encode(noises()[:1]), [model.config.blank_token_id, 5, 40]
    state = np.zeros((1, 64 * model.config.num_decoder_layers), np.float32)
    for token in tokens:
        logits, state = running.decode_step([frames[3]], [token], state)
    with torch.inference_mode():
        expected = model.joint(
            model.decoder(torch.tensor([tokens]))[0, -1], torch.tensor(as_array(frames[3]))
        ).numpy()
    for found, own in zip(np.split(logits[0], [-5]), np.split(expected, [-5]), strict=True):
        assert distance(found - found.mean(), own - own.mean()) < 0.03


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


def test_bfloat16_stays_near_float32(saved, monkeypatch):
    expected = opened(saved[0], "torch").engine.encode(noises()[:3])
    monkeypatch.setattr("speechfleet.worker.models.parakeet.torch_engine.capability", lambda _: 9)
    found = opened(saved[0], "torch").engine.encode(noises()[:3])
    assert 1e-3 < distance(torch.cat(found), torch.cat(expected)) < 0.06


def test_torch_decode_step_and_encoder_run_on_the_meta_device(saved):
    """Meta tensors have no values, so anything that a CUDA graph forbids (a sync, a data-dependent shape) raises."""
    engine = TorchEngine(Checkpoint(saved[0]), "meta", 1)
    before = dict(vars(engine.greedy))
    with torch.inference_mode():
        engine.greedy.decode_steps(8)
    assert [name for name, each in vars(engine.greedy).items() if each is not before[name]] == []
    assert all(each.is_meta for each in engine.encode(noises()))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def replaying(request, saved, monkeypatch):
    """An engine that replays graphs, one that records none, and their device."""
    eager = opened(saved[0], "torch", device := request.param).engine
    eager.greedy.graphs._recorder = eager.encoder.graphs._recorder = None
    if device == "cpu":
        fake_graphs(monkeypatch)
    return opened(saved[0], "torch", device).engine, eager, device


def test_replayed_graphs_write_the_eager_tokens_in_every_bucket(replaying):
    engine, eager, _ = replaying
    encoded, before = engine.encode(noises()[:3]), addresses(engine.greedy)
    for windows in (encoded, encoded[::-1] * 4, encoded[1:2] * 520):
        found, expected = (
            [[(t.id, t.frame) for t in read_tokens(own)] for own in each.search(windows)]
            for each in (engine, eager)
        )
        assert found == expected
    assert (engine.greedy.graphs.is_on, addresses(engine.greedy)) == (True, before)


def test_replayed_tiles_encode_as_each_window_alone_does(replaying):
    engine, eager, device = replaying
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
