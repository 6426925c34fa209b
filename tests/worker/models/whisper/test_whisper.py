"""The real whisper-base, in this process."""

import itertools
from dataclasses import replace

import jiwer
import numpy as np
import pytest

from rig import media, words
from rig.units import references, run, source, transcribe, work
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.models.whisper.engine import Hypothesis


def samples_of(path):
    return np.concatenate(list(Recording(source(path))))


def error_rate(reference, transcribed):
    return jiwer.wer(" ".join(words(reference)), " ".join(words(transcribed)))


@pytest.fixture
def long_sample(tmp_path):
    return media.save(tmp_path / "long.wav", np.tile(media.speech(), 8))


@pytest.fixture
def spied(whisper, monkeypatch):
    """Records the engine's calls. A test sets `spoil` to corrupt the hypotheses that the engine returns."""

    class Spy:
        def __init__(self):
            self.encoded, self.prompts, self.spoil = [], [], lambda hypothesis: hypothesis

    spy, encode, generate = Spy(), whisper.engine.encode, whisper.engine.generate

    def spy_encode(spectrograms, *, short):
        spy.encoded.append((len(spectrograms), short))
        return encode(spectrograms, short=short)

    def spy_generate(windows, prompts, temperature):
        spy.prompts += [whisper.processor.vocabulary.decode(prompt) for prompt in prompts]
        return [spy.spoil(hypothesis) for hypothesis in generate(windows, prompts, temperature)]

    monkeypatch.setattr(whisper.engine, "encode", spy_encode)
    monkeypatch.setattr(whisper.engine, "generate", spy_generate)
    return spy


def looping(hypothesis):
    return replace(hypothesis, tokens=hypothesis.tokens[:4] + hypothesis.tokens[2:4] * 110, finished=False)


def test_long_recording_is_batched_and_loses_no_word_at_a_seam(whisper, spied, long_sample):
    result = transcribe(whisper, long_sample)
    assert words(result.text) == words(media.TEXT) * 8
    assert spied.encoded[0][0] >= 4
    assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(result.segments))
    assert result.duration - 0.6 < result.segments[-1].end <= result.duration


def test_language_is_detected_with_no_second_encoder_pass(whisper, spied, sample):
    assert transcribe(whisper, sample).language == "en"
    assert spied.encoded == [(1, True)]


def test_keywords_and_prompt_go_before_every_window(whisper, spied, long_sample):
    transcribe(whisper, long_sample, keywords=["Zyx", " Qoph  Ltd", "Zyx"], prompt="A walk. <|endoftext|>")
    assert len(spied.prompts) >= 4
    assert set(spied.prompts) == {" Zyx, Qoph Ltd. A walk. <|endoftext|>"}


def test_what_does_not_fit_the_context_is_reported(whisper, sample):
    result = transcribe(
        whisper, sample, keywords=[f"term{number}" for number in range(200)], prompt="So. " * 50
    )
    assert [warning.code for warning in result.warnings] == ["keywords_cut", "prompt_cut"]


def test_jobs_in_one_batch_keep_their_own_options(whisper, sample):
    jobs = [work(sample), work(sample, language="de", prompt="Guten Tag."), work(sample, language="English")]
    together = run(whisper, *jobs)
    assert together[jobs[0]] == together[jobs[2]] == transcribe(whisper, sample)
    assert together[jobs[1]].language == "de"


def test_window_that_loops_is_retried_with_its_full_padding(whisper, spied, sample):
    spied.spoil = lambda hypothesis: looping(hypothesis) if len(spied.prompts) == 1 else hypothesis
    result = transcribe(whisper, sample)
    assert (words(result.text), result.warnings) == (words(media.TEXT), [])
    assert spied.encoded == [(1, True), (1, False)]


def test_window_whose_text_ends_long_after_its_audio_is_retried_with_its_full_padding(whisper, spied, sample):
    stamps = whisper.processor.vocabulary.first_timestamp
    lost = Hypothesis([stamps, *whisper.processor.vocabulary.encode(" The"), stamps + 1286], True, -0.1, 0)
    spied.spoil = lambda hypothesis: lost if len(spied.prompts) == 1 else hypothesis
    assert words(transcribe(whisper, sample).text) == words(media.TEXT)
    assert spied.encoded == [(1, True), (1, False)]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (looping, "kept repeating itself"),
        (lambda hypothesis: replace(hypothesis, finished=False), "limit of tokens"),
    ],
)
@pytest.mark.slow
def test_window_that_stays_bad_gives_a_warning_with_its_times(whisper, spied, tmp_path, spoil, reason):
    spied.spoil = spoil
    samples = np.concatenate([media.silence(10), media.sentence(media.FIRST)])
    result = transcribe(whisper, media.save(tmp_path / "a.wav", samples))
    first, second = result.warnings  # The window is split, and each half gets a warning.
    assert all(each.code == "unreliable_text" and reason in each.message for each in (first, second))
    assert (first.start, first.end, second.end) == pytest.approx((10, second.start, result.duration), abs=0.6)
    assert words(result.text)[:3] == ["the", "weather", "is"]
    assert len(words(result.text)) <= len(words(media.FIRST)) + 1


def test_speech_that_the_model_stopped_short_of_is_read_too(whisper, spied, sample):
    stamps = whisper.processor.vocabulary.first_timestamp
    first = Hypothesis(
        [stamps, *whisper.processor.vocabulary.encode(f" {media.FIRST}"), stamps + 200], True, -0.1, 0
    )
    spied.spoil = lambda hypothesis: first if len(spied.prompts) == 1 else hypothesis
    assert words(transcribe(whisper, sample).text) == words(media.TEXT)


@pytest.mark.parametrize("texts", [[media.FIRST, media.SECOND], [media.FIRST]])
def test_window_whose_middle_the_model_skipped_is_read_in_halves(whisper, spied, tmp_path, texts):
    sample = media.save(tmp_path / "a.wav", np.concatenate([media.sentence(text) for text in texts]))
    stamps = whisper.processor.vocabulary.first_timestamp
    ends = Hypothesis(
        [stamps, *whisper.processor.vocabulary.encode(" The station."), stamps + 420], True, -0.1, 0
    )
    spied.spoil = lambda hypothesis: ends if len(spied.prompts) == 1 else hypothesis
    assert words(transcribe(whisper, sample).text) == words(" ".join(texts))


def test_speech_that_gave_no_words_is_reported(whisper, spied, sample):
    spied.spoil = lambda hypothesis: replace(hypothesis, tokens=[])
    result = transcribe(whisper, sample)
    assert (result.text, {warning.code for warning in result.warnings}) == ("", {"unread_speech"})


def test_speech_that_really_repeats_is_kept(whisper, tmp_path):
    result = transcribe(whisper, media.save(tmp_path / "a.wav", np.tile(media.sentence(media.SECOND), 5)))
    assert (words(result.text), result.warnings) == (words(media.SECOND) * 5, [])


@pytest.mark.slow
@pytest.mark.parametrize("times", [4, 6, 8])
@pytest.mark.parametrize("with_words", [False, True])
def test_real_sentence_is_written_as_often_as_it_is_said(whisper, speech, tmp_path, times, with_words):
    once = np.append(samples_of(speech / "clips" / "1089-134691-0000.flac"), media.silence(0.4))
    result = transcribe(whisper, media.save(tmp_path / "a.wav", np.tile(once, times)), words=with_words)
    assert (words(result.text), result.warnings) == (words("He could wait no longer") * times, [])
    assert result.segments[-1].end > result.duration - 1.5


def test_real_clips_are_read_well(whisper, speech):
    rows = references(speech / "clips")[::4]
    transcribed = [transcribe(whisper, speech / "clips" / row["file"], language="en").text for row in rows]
    assert error_rate(" ".join(row["text"] for row in rows), " ".join(transcribed)) < 0.16


def test_real_languages_are_told_apart(whisper, speech):
    rows = references(speech / "languages")
    found = [transcribe(whisper, speech / "languages" / row["file"]).language for row in rows]
    assert found == [row["language"] for row in rows]


def test_change_of_language_inside_a_window_is_followed(whisper, speech, tmp_path):
    spanish = [samples_of(speech / "languages" / f"fleurs-es-00{number}.ogg") for number in (2, 0)]
    result = transcribe(
        whisper, media.save(tmp_path / "a.wav", np.concatenate([media.speech() / 4, *spanish]))
    )
    assert words(result.text)[: len(words(media.TEXT))] == words(media.TEXT)
    assert "cantidad de gente" in result.text
    assert "planes de viaje" in result.text
    assert result.language == "es"


def test_short_sentence_in_another_language_is_kept(whisper, speech, tmp_path):
    german = samples_of(speech / "languages" / "fleurs-de-003.ogg")
    english = media.sentence(media.SECOND)[:-2_000] * np.abs(german).max()
    result = transcribe(whisper, media.save(tmp_path / "a.wav", np.concatenate([german, english])))
    assert "Männer und Frauen" in result.text
    assert (words(result.text)[-4:], result.language) == (words(media.SECOND)[-4:], "de")


def test_translation_is_english_and_names_the_spoken_language(whisper, speech):
    result = transcribe(whisper, speech / "languages" / "fleurs-es-002.ogg", translate=True)
    assert result.language == "es"
    assert {"people", "the"} <= set(words(result.text))
