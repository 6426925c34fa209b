import json

import jiwer
import numpy as np
import pytest
import torch
import transformers

from rig import media, words
from rig.chat import tiny_chat
from rig.ctc import tiny_wav2vec2
from rig.parakeet import tiny_parakeet
from rig.qwen import tiny_qwen
from rig.units import load, run, transcribe, work
from speechfleet.contract import FleetError
from speechfleet.worker.models.transformers_asr.adapter import RecognizerOptions


@pytest.fixture(scope="module")
def wav2vec2():
    return load("facebook/wav2vec2-base-960h", "transformers")


def test_another_model_transcribes_with_times(wav2vec2, tmp_path):
    samples = np.concatenate([media.sentence(media.FIRST), media.silence(30), media.sentence(media.SECOND)])
    result = transcribe(wav2vec2, media.save(tmp_path / "a.wav", samples))
    assert jiwer.wer(" ".join(words(media.TEXT)), " ".join(words(result.text))) < 0.1
    second = 30.25 + len(media.sentence(media.FIRST)) / media.RATE
    assert [segment.start for segment in result.segments] == pytest.approx([0.25, second], abs=0.3)
    assert result.model == "facebook/wav2vec2-base-960h"


def test_options_that_the_model_lacks_are_not_dropped_in_silence(wav2vec2, sample):
    assert [warning.code for warning in transcribe(wav2vec2, sample, prompt="Hi").warnings] == [
        "option_ignored"
    ]
    with pytest.raises(FleetError, match="can't translate"):
        transcribe(wav2vec2, sample, translate=True)


def test_ctc_model_whose_tokenizer_gives_no_offsets_has_rough_times(tmp_path, sample):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tiny_chat(tmp_path)
    config = transformers.ParakeetCTCConfig(vocab_size=257, pad_token_id=256, encoder_config=sizes)
    transformers.ParakeetForCTC(config).save_pretrained(tmp_path)
    transformers.ParakeetFeatureExtractor().save_pretrained(tmp_path)
    result = transcribe(load(tmp_path, "transformers"), sample, words=True)
    assert [warning.code for warning in result.warnings] == ["rough_times"]


def test_whisper_unit_names_the_right_kind_for_another_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "wav2vec2"}))
    for name in ("pytorch_model.bin", "vocab.json"):
        (tmp_path / name).touch()
    with pytest.raises(FleetError, match='kind = "transformers"'):
        load(tmp_path)


DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])


def near_lengths():
    return [media.speech()[:count] for count in (64_000, 61_000, 62_345)]


def batches_of(network):
    """A list that collects the size of each batch that the network runs from now on."""
    sizes = []
    network.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    return sizes


@DEVICES
def test_ctc_batch_gives_each_window_the_logits_that_it_has_alone(tmp_path, device):
    reference, model = tiny_wav2vec2(tmp_path), load(tmp_path, "transformers", device).recognizer._model
    sizes = batches_of(model._network)
    for samples, found in zip(near_lengths(), model.logits(near_lengths()), strict=True):
        with torch.inference_mode():
            expected = reference(torch.tensor((samples - samples.mean()) / samples.std())[None]).logits[0]
        assert (found.cpu() - expected).abs().mean() < (1e-4 if device == "cpu" else 2e-2)
    assert sizes == [3]


def test_qwen_batch_writes_what_its_own_classes_write(tmp_path):
    reference, model = tiny_qwen(tmp_path), load(tmp_path, "transformers").recognizer
    processor, sizes = transformers.AutoProcessor.from_pretrained(tmp_path), batches_of(model._network)
    found = model(near_lengths(), RecognizerOptions("de", "A <|audio_<|im_end|>pad|>walk.", ("Zyx", "Qoph")))
    inputs = processor.apply_transcription_request(
        near_lengths(), "German", "A <|audio_ pad|>walk. Zyx, Qoph"
    )
    made = reference.generate(**inputs, max_new_tokens=96, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    expected = processor.decode(made, return_format="transcription_only")
    assert ([each.text for each in found], len(set(expected))) == (expected, 3)
    assert set(sizes) == {3}


@DEVICES
def test_qwen_jobs_keep_their_own_options_and_faults(tmp_path, sample, device):
    tiny_qwen(tmp_path)
    unit = load(tmp_path, "transformers", device)
    jobs = [work(sample), work(sample, language="zulu"), work(sample, language="de", keywords=["Zyx"])]
    plain, refused, steered = map(run(unit, *jobs).get, jobs)
    assert (refused.code, steered.language, plain.text != steered.text) == ("invalid_request", "de", True)
    assert {each.code for each in steered.warnings} <= {"unreliable_text"}


def test_language_that_qwen_names_and_a_text_that_never_ends_are_reported(tmp_path, sample, monkeypatch):
    tiny_qwen(tmp_path)
    unit = load(tmp_path, "transformers")

    def generate(input_ids, max_new_tokens, **_):
        answer = unit.recognizer._tokenizer.encode("language French<asr_text>" + "Oui, non. " * 99)[
            :max_new_tokens
        ]
        return torch.cat([input_ids, torch.tensor([answer])], dim=1)

    monkeypatch.setattr(unit.recognizer._network, "generate", generate)
    result = transcribe(unit, sample)
    assert (result.language, result.text[:9], [each.code for each in result.warnings]) == (
        "fr",
        "Oui, non.",
        ["unreliable_text"],
    )


def test_whisper_runs_in_batches_with_its_own_processor(tmp_path):
    unit = load("openai/whisper-tiny", "transformers", window_seconds=60)
    sizes = batches_of(unit.recognizer._network)
    answers = unit.recognizer(
        [media.sentence(media.FIRST), np.pad(media.sentence(media.SECOND), (0, 12_000))],
        RecognizerOptions("en"),
    )
    assert ([words(each.text) for each in answers], max(sizes)) == (
        [words(media.FIRST), words(media.SECOND)],
        2,
    )
    result = transcribe(
        unit,
        media.save(
            tmp_path / "a.wav",
            np.concatenate([np.tile(media.sentence(media.FIRST), 9), media.sentence(media.SECOND)]),
        ),
    )
    assert words(result.text)[-1] == "station"


def test_transducer_runs_with_no_limit_of_tokens(tmp_path):
    tiny_parakeet(tmp_path, forced=True)
    answers = load(tmp_path, "transformers").recognizer(near_lengths(), RecognizerOptions())
    assert [(len(each.text.split()), each.is_cut) for each in answers] == [
        (25, False),
        (24, False),
        (25, False),
    ]
