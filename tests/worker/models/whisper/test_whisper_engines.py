"""The engines against transformers' own Whisper, on tiny random weights. No Redis and no download."""

import json

import numpy as np
import pytest
import torch
import transformers

from rig.units import load, tiny_whisper
from speechfleet.worker.models.whisper.engine import KnownText, PositionSpans
from speechfleet.worker.models.whisper.features import LogMel, sample_positions

AUDIO = np.float32(np.random.default_rng(0).normal(0, 0.1, 48_000) * np.sin(np.arange(48_000) / 900))
ENGINES = [
    *((name, "cpu") for name in ("onnxruntime", "torch", "mlx")),
    pytest.param("torch", "cuda:0", marks=pytest.mark.cuda),
]


def engine_for(name, folder, device="cpu"):
    unit = load(folder, device=device, cache=folder / "cache", engine=name)
    return unit.engine, unit.processor.vocabulary


def assert_agrees_with_transformers(name, model, folder, device="cpu"):
    engine, vocabulary = engine_for(name, folder, device)
    spectrogram = LogMel(80)(AUDIO)
    with torch.no_grad():
        features = torch.tensor(spectrogram.padded(1500))[None]
        logits = model(features, decoder_input_ids=torch.tensor([[vocabulary.start]])).logits[0, 0]
    expected = logits[list(vocabulary.languages.values())].log_softmax(0).numpy()
    (encoded,) = engine.encode([engine.features(AUDIO)], short=False)
    ((probabilities,),) = engine.languages(
        [encoded], [PositionSpans([range(spectrogram.audio_positions)], spectrogram.audio_positions)]
    )
    assert expected.std() > 0.5
    assert np.abs(np.log(probabilities) - expected).mean() < 0.1


@pytest.mark.parametrize("bands", [80, 128])
def test_spectrogram_is_the_one_whisper_was_trained_on(bands):
    expected = transformers.WhisperFeatureExtractor(bands)(AUDIO, sampling_rate=16_000)["input_features"][0]
    assert np.abs(LogMel(bands)(AUDIO).padded(1500) - expected).max() < 1e-3


@pytest.mark.parametrize(("name", "device"), ENGINES)
def test_engine_agrees_with_transformers(tmp_path, name, device):
    assert_agrees_with_transformers(name, tiny_whisper(tmp_path), tmp_path, device)


@pytest.mark.parametrize(("name", "device"), ENGINES)
def test_engine_decodes_a_batch_of_short_windows_from_a_timestamp_on(tmp_path, name, device):
    tiny_whisper(tmp_path)
    engine, vocabulary = engine_for(name, tmp_path, device)
    windows = engine.encode([engine.features(AUDIO), engine.features(AUDIO[:9_000])], short=True)
    hypotheses = engine.generate(
        windows, [vocabulary.prompt([5], code, translate=False) for code in ("en", "de")], 0
    )
    assert [hypothesis.tokens[0] >= vocabulary.first_timestamp for hypothesis in hypotheses] == [True, True]
    assert all(
        len(hypothesis.tokens) <= 224 and np.isfinite(hypothesis.mean_log_probability)
        for hypothesis in hypotheses
    )


@pytest.mark.parametrize("name", ["onnxruntime", "torch", "mlx"])
def test_prompts_of_several_lengths_each_get_their_own_hypothesis(tmp_path, name):
    tiny_whisper(tmp_path, forced_tokens=20)
    engine, vocabulary = engine_for(name, tmp_path)
    windows = engine.encode([engine.features(AUDIO)] * 3, short=True)
    prompts = [vocabulary.prompt(context, "en", translate=False) for context in ([], [5, 6], [])]
    alone = [engine.generate(windows[:1], [prompt], 0)[0].tokens for prompt in prompts]
    assert alone[0] != alone[1]
    assert [each.tokens for each in engine.generate(windows, prompts, 0)] == alone
    assert engine.generate([], [], 0) == []


def test_sampled_positions_keep_all_the_audio_and_stand_for_all_thirty_seconds():
    for audio_positions in range(1, 1501):
        positions, bias = sample_positions(audio_positions)
        assert positions[:audio_positions].tolist() == list(range(audio_positions))
        assert np.all(np.diff(positions) > 0)
        assert len(positions) <= audio_positions + (1500 - audio_positions) // 12 + 1
        assert np.exp(bias).sum() == pytest.approx(1500, rel=1e-4)


@pytest.mark.parametrize(("name", "device"), ENGINES)
def test_engine_finds_languages_in_spans_and_times_tokens(tmp_path, name, device):
    """The model's config lists no languages, and names alignment heads in layers that it doesn't have."""
    tiny_whisper(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"alignment_heads": [[7, 0], [19, 11]]}))
    engine, vocabulary = engine_for(name, tmp_path, device)
    windows = engine.encode([engine.features(AUDIO), engine.features(AUDIO[:9_000])], short=True)
    spans = [PositionSpans([range(151), range(20, 70)], 151), PositionSpans([range(29)], 29)]
    (whole, part), (other,) = engine.languages(windows, spans)
    assert [each.sum() for each in (whole, part, other)] == pytest.approx([1] * 3, abs=1e-2)
    assert (whole != part).any()
    assert other == pytest.approx(engine.languages(windows[1:], spans[1:])[0][0], abs=1e-3)
    prompt = vocabulary.prompt([], "en", translate=False)
    texts = [KnownText(prompt, [5, 6, 7], 151), KnownText(prompt, [9, 8, 7, 6, 5], 20)]
    together = engine.align(windows, texts)
    assert [each.attention.shape for each in together] == [(4, 151), (6, 20)]
    for found, window, text in zip(together, windows, texts, strict=True):
        (alone,) = engine.align([window], [text])
        assert found.attention.sum(axis=1) == pytest.approx(1, abs=1e-2)
        assert found.attention == pytest.approx(alone.attention, abs=1e-3)
        assert found.probabilities == pytest.approx(alone.probabilities, rel=2e-2)


@pytest.mark.parametrize(("name", "device"), ENGINES)
def test_forced_model_writes_its_script_on_every_engine(tmp_path, name, device):
    tiny_whisper(tmp_path, forced_tokens=40)
    engine, vocabulary = engine_for(name, tmp_path, device)
    windows = engine.encode([engine.features(AUDIO)], short=True)
    (found,) = engine.generate(windows, [vocabulary.prompt([], "en", translate=False)], 0)
    assert (found.tokens, found.finished) == ([vocabulary.first_timestamp, *range(1000, 1040)], True)


@pytest.mark.parametrize("saving", [{"max_shard_size": "1MB"}, {"dtype": torch.bfloat16}, None])
def test_sharded_half_and_pickled_weights_all_convert(tmp_path, saving):
    model = tiny_whisper(tmp_path, **saving or {})
    if saving is None:
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for name in ("onnxruntime", "torch", "mlx"):
        assert_agrees_with_transformers(name, model, tmp_path)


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
    from rig.units import transcribe
    from speechfleet.contract import FleetError

    tiny_whisper(tmp_path, layers)
    generation = tmp_path / "generation_config.json"
    generation.write_text(json.dumps(json.loads(generation.read_text()) | change))
    with pytest.raises(FleetError, match=reason) as caught:
        transcribe(load(tmp_path, cache=tmp_path / "cache"), sample, **fields)
    assert caught.value.code == "invalid_request"
