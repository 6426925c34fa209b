"""The engines against transformers' own Whisper, on tiny random weights. No Redis and no download."""

import json

import numpy as np
import pytest
import torch
import transformers

from rig.units import tiny_whisper
from speechfleet.worker.units.whisper.checkpoint import Checkpoint
from speechfleet.worker.units.whisper.features import LogMel
from speechfleet.worker.units.whisper.vocabulary import Vocabulary

SOUND = np.float32(np.random.default_rng(0).normal(0, 0.1, 48_000) * np.sin(np.arange(48_000) / 900))
ENGINES = ["onnxruntime", "ctranslate2", pytest.param("cuda", marks=pytest.mark.cuda)]


def engine_for(name, folder):
    checkpoint = Checkpoint(folder)
    vocabulary = Vocabulary(checkpoint)
    if name == "onnxruntime":
        from speechfleet.worker.units.whisper.onnx_engine import OnnxEngine

        return OnnxEngine(checkpoint, vocabulary, folder / "cache", 1), vocabulary
    pytest.importorskip("ctranslate2")
    from speechfleet.worker.devices import _load_cublas
    from speechfleet.worker.units.whisper.ct2_engine import Ct2Engine

    assert name != "cuda" or _load_cublas()
    return Ct2Engine(
        checkpoint, vocabulary, folder / "cache", 1, "cuda:0" if name == "cuda" else "cpu"
    ), vocabulary


def assert_agrees_with_transformers(name, model, folder):
    engine, vocabulary = engine_for(name, folder)
    spectrogram = LogMel(80)(SOUND)
    with torch.no_grad():
        features = torch.tensor(spectrogram.padded(1500))[None]
        logits = model(features, decoder_input_ids=torch.tensor([[vocabulary.start]])).logits[0, 0]
    expected = logits[list(vocabulary.languages.values())].log_softmax(0).numpy()
    (encoded,) = engine.encode([spectrogram], short=False)
    (chances,) = engine.languages(encoded, [range(spectrogram.heard)], spectrogram.heard)
    assert expected.std() > 0.5
    assert np.abs(np.log(list(chances.values())) - expected).mean() < 0.1


@pytest.mark.parametrize("bands", [80, 128])
def test_spectrogram_is_the_one_whisper_was_trained_on(bands):
    expected = transformers.WhisperFeatureExtractor(bands)(SOUND, sampling_rate=16_000)["input_features"][0]
    assert np.abs(LogMel(bands)(SOUND).padded(1500) - expected).max() < 1e-3


@pytest.mark.parametrize("name", ENGINES)
def test_engine_agrees_with_transformers(tmp_path, name):
    assert_agrees_with_transformers(name, tiny_whisper(tmp_path), tmp_path)


@pytest.mark.parametrize("name", ENGINES)
def test_engine_decodes_a_batch_of_short_windows_from_a_timestamp_on(tmp_path, name):
    tiny_whisper(tmp_path)
    engine, vocabulary = engine_for(name, tmp_path)
    windows = engine.encode([LogMel(80)(SOUND), LogMel(80)(SOUND[:9_000])], short=True)
    attempts = engine.generate(
        windows, [vocabulary.prompt([5], code, translate=False) for code in ("en", "de")], 0
    )
    assert [attempt.tokens[0] >= vocabulary.first_timestamp for attempt in attempts] == [True, True]
    assert all(len(attempt.tokens) <= 224 and np.isfinite(attempt.mean_log_chance) for attempt in attempts)


def test_sampled_positions_keep_all_the_sound_and_stand_for_all_thirty_seconds():
    from speechfleet.worker.units.whisper.onnx_engine import sample_positions

    for heard in range(1, 1501):
        positions, bias = sample_positions(heard)
        assert positions[:heard].tolist() == list(range(heard))
        assert np.all(np.diff(positions) > 0)
        assert len(positions) <= heard + (1500 - heard) // 12 + 1
        assert np.exp(bias).sum() == pytest.approx(1500, rel=1e-4)


@pytest.mark.cuda
def test_cuda_runs_in_half_precision_where_the_card_has_it(tmp_path):
    tiny_whisper(tmp_path)
    engine, _ = engine_for("cuda", tmp_path)
    assert ("float16" in engine.precision) == (torch.cuda.get_device_capability() >= (7, 0))


@pytest.mark.parametrize("saving", [{"max_shard_size": "1MB"}, {"dtype": torch.bfloat16}, None])
def test_sharded_half_and_pickled_weights_all_convert(tmp_path, saving):
    model = tiny_whisper(tmp_path, **saving or {})
    if saving is None:
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_agrees_with_transformers("onnxruntime", model, tmp_path)


@pytest.mark.parametrize(
    ("layers", "change", "fields", "reason"),
    [
        (1, {}, {"translate": True}, "can't translate"),
        (2, {"is_multilingual": False}, {"translate": True}, "can't translate"),
        (2, {"is_multilingual": False}, {"language": "de"}, "doesn't know the language 'de'"),
        (2, {}, {"language": "cantonese"}, "doesn't know the language 'yue'"),
    ],
)
def test_what_a_model_cannot_do_is_refused(tmp_path, sample, layers, change, fields, reason):
    from rig.units import load, transcribe
    from speechfleet.contract import FleetError

    tiny_whisper(tmp_path, layers)
    generation = tmp_path / "generation_config.json"
    generation.write_text(json.dumps(json.loads(generation.read_text()) | change))
    with pytest.raises(FleetError, match=reason) as caught:
        transcribe(load(tmp_path, cache=tmp_path / "cache"), sample, **fields)
    assert caught.value.code == "invalid_request"
