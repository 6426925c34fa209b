"""The `parakeet` kind on its real weights."""

import itertools

import jiwer
import numpy as np
import pytest
import transformers

from rig import media, talk, words
from rig.parakeet import REAL, tiny_parakeet
from rig.timing import all_words, boundary_errors, is_in_order, timed_clips
from rig.units import load, references, source, transcribe
from speechfleet.contract import FleetError
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.parakeet.engine import EmittedToken, read_tokens
from speechfleet.worker.models.parakeet.second_pass import PreparedWindow
from speechfleet.worker.models.parakeet.words import to_segments


@pytest.fixture(scope="module")
def parakeet():
    return load(REAL, "parakeet")


def samples_of(path):
    return np.concatenate(list(Recording(source(path))))


def test_sentences_become_segments_and_the_language_is_named(parakeet, sample):
    result = transcribe(parakeet, sample)
    assert [words(each.text) for each in result.segments] == [words(media.FIRST), words(media.SECOND)]
    assert (result.language, result.warnings, result.segments[0].words) == ("en", [], [])
    assert result.segments[1].start == pytest.approx(
        len(media.sentence(media.FIRST)) / media.RATE + 0.25, abs=0.3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_torch_engine_gives_the_same_words_and_writes_the_tokens_of_transformers(parakeet, sample):
    unit = load(REAL, "parakeet", engine="torch")
    ours, theirs = (transcribe(each, sample, words=True) for each in (parakeet, unit))
    assert words(theirs.text) == words(media.TEXT)
    starts = [[word.start for word in all_words(each.segments)] for each in (ours, theirs)]
    assert starts[0] == pytest.approx(starts[1], abs=0.17)
    windows = [media.speech(), media.speech()[4_000:]]
    found = list(map(read_tokens, unit.engine.search(unit.engine.encode(windows))))
    del unit
    model, processor = (
        each.from_pretrained(REAL) for each in (transformers.ParakeetForTDT, transformers.AutoProcessor)
    )
    for samples, tokens in zip(windows, found, strict=True):
        made = model.generate(
            **processor(samples, sampling_rate=16_000), return_dict_in_generate=True
        ).sequences[0]
        assert [each.id for each in tokens] == made[made != model.config.blank_token_id].tolist()


@pytest.mark.parametrize("gain", [1e-4, 3e4])
def test_level_and_long_silence_change_no_word_and_no_time(parakeet, tmp_path, gain):
    samples = np.concatenate([media.silence(45), media.sentence(media.FIRST) * gain, media.silence(9)])
    (segment,) = transcribe(parakeet, media.save(tmp_path / "a.wav", samples, codec="pcm_f32le")).segments
    assert (words(segment.text), segment.start) == (words(media.FIRST), pytest.approx(45.25, abs=0.3))


@pytest.mark.parametrize("seconds", [0.001, 0.1, 5])
def test_noise_gives_an_empty_transcript(parakeet, tmp_path, seconds):
    result = transcribe(parakeet, media.save(tmp_path / "a.wav", media.hiss(seconds)))
    assert (result.text, result.segments, result.language, result.warnings) == ("", [], None, [])


def test_prompt_and_keywords_that_cannot_be_written_are_warned_of(parakeet, sample):
    result = transcribe(parakeet, sample, prompt="A walk.", keywords=["market", "東京"])
    assert words(result.text) == words(media.TEXT)
    assert [each.code for each in result.warnings] == ["option_ignored", "keywords_cut"]


def test_keyword_mends_a_name_and_a_thousand_others_change_nothing(parakeet, tmp_path):
    path = media.save(
        tmp_path / "a.wav", talk.line(talk.WOMAN, "Please send the report to Kathrynne Zyntriq today.")
    )
    others = [
        "".join(each)
        for each in itertools.product("BCDFGKLMPT", "aeiou", "lnrst", ("ley", "ton", "sen", "by"))
    ]
    plain, helped, crowded = (
        words(transcribe(parakeet, path, keywords=each).text) for each in ([], ["Kathryn"], others)
    )
    assert (len(others), "kathryn" in plain, crowded[:5], crowded[-1]) == (1000, False, plain[:5], "today")
    assert helped[:6] == [*plain[:5], "kathryn"]


def test_sentence_that_the_first_pass_leaves_out_is_read_alone(parakeet, sample, monkeypatch):
    search, passes = parakeet.engine.search, []

    def forgetful(windows):
        passes.append(len(windows))
        (tokens,) = search(windows)
        full_stop = [parakeet.processor.vocabulary.texts[each.id] for each in read_tokens(tokens)].index(".")
        return [tokens if len(passes) > 1 else tokens[full_stop + 1 :]]

    expected = transcribe(parakeet, sample, words=True)
    monkeypatch.setattr(parakeet.engine, "search", forgetful)
    result = transcribe(parakeet, sample, words=True)
    assert (words(result.text), passes, result.warnings) == (words(media.TEXT), [1, 1], [])
    starts = [[word.start for word in all_words(each.segments)] for each in (result, expected)]
    assert starts[0] == pytest.approx(starts[1], abs=0.25)


def test_gap_ends_before_the_space_that_begins_a_number(parakeet):
    reference = [(" so", 0), (".", 1), (" ", 50), ("5", 51)]
    tokens = [
        EmittedToken(parakeet.processor.vocabulary.texts.index(text), frame, 1, 1)
        for text, frame in reference
    ]
    (gap,) = parakeet.processor.second_pass.gaps(PreparedWindow(None, np.ones(131, bool), False), tokens)
    assert (gap.first, gap.last, gap.insert_at) == (1, 51, 2)


def test_speech_that_gets_no_words_is_warned_of(tmp_path, sample):
    tiny_parakeet(tmp_path, silent=True)
    unit = load(tmp_path, "parakeet", cache=tmp_path / "cache")
    short = media.save(tmp_path / "short.wav", media.speech()[:16_000])
    for result in (transcribe(unit, sample, language="en"), transcribe(unit, short)):
        assert (result.text, [each.code for each in result.warnings]) == ("", ["unread_speech"])
    with pytest.raises(FleetError, match="unsupported_language"):
        transcribe(unit, sample)


def test_cuts_from_the_middle_of_sentences_get_their_words_in_latin_letters(parakeet, speech, tmp_path):
    dice = np.random.default_rng(5)
    clips = [
        (samples_of(speech / "clips" / row["file"]), row["text"]) for row in references(speech / "clips")
    ]
    right = total = 0
    for samples, text in [each for each in clips if len(each[0]) > 4 * media.RATE][:20]:
        start = dice.integers(8_000, len(samples) - 44_000)
        cut = np.append(samples[start : start + 35_200], media.silence(0.4))
        found = words(transcribe(parakeet, media.save(tmp_path / "a.wav", cut)).text)
        assert found
        right += sum(word in words(text) for word in found)
        total += len(found)
    assert right > 0.75 * total


@pytest.mark.parametrize("language", ["ja", "zh"])
def test_language_that_the_model_lacks_fails(parakeet, speech, language):
    (path,) = (speech / "languages").glob(f"fleurs_{language}_*")
    with pytest.raises(FleetError, match="unsupported_language.*Use a Whisper unit"):
        transcribe(parakeet, path)


def test_wrong_language_is_warned_of(parakeet, sample):
    assert [each.code for each in transcribe(parakeet, sample, language="es").warnings] == ["wrong_language"]


def test_short_phrase_is_not_written_in_another_alphabet_than_its_language_has(
    parakeet, tmp_path, monkeypatch
):
    clip, letter = (
        media.save(tmp_path / "a.wav", media.sentence(media.FIRST)[:40_000]),
        parakeet.processor.vocabulary.texts.index("ж"),
    )
    plain, join = transcribe(parakeet, clip).text, parakeet.engine._join

    def mistaken(sums):
        logits = join(sums)
        scores = logits[:, : len(parakeet.processor.vocabulary.texts)]
        scores[:, letter] = np.where(scores.argmax(1) < scores.shape[1] - 1, scores.max(1) + 1, -99)
        return logits

    monkeypatch.setattr(parakeet.engine, "_join", mistaken)
    texts = [transcribe(parakeet, clip, language=each).text for each in ("en", "ru", None)]
    assert (texts[0], "ж" in texts[1], "ж" in texts[2]) == (plain, True, False)


def test_model_that_lists_no_languages_is_judged_by_its_letters(tmp_path, sample):
    tiny_parakeet(tmp_path)
    with pytest.raises(FleetError, match="doesn't know the language 'de'"):
        transcribe(load(tmp_path, "parakeet", cache=tmp_path / "cache"), sample, language="de")
    german = load(tmp_path, "parakeet", cache=tmp_path / "cache", languages=["German"])
    assert transcribe(german, media.save(tmp_path / "a.wav", media.speech()[:24_000])).language == "de"


def test_words_take_their_tokens_durations_less_silence_and_a_pause_ends_a_segment():
    reference = [
        ("Dr", 1, 1),
        (".", 2, 1),
        (" Re", 3, 2),
        ("ed", 5, 4),
        (" came", 7, 2),
        (".", 15, 1),
        (" So", 16, 0),
        (" yes", 40, 4),
    ]
    tokens = [EmittedToken(0, frame, duration, 0.5) for _, frame, duration in reference]
    window = Window(10, media.silence(4.2), np.ones(132, np.float32))
    segments = to_segments(tokens, [text for text, *_ in reference], window, 0.1, np.arange(132) > 9)
    assert [each.text for each in segments] == ["Dr. Reed came.", "So", "yes"]
    assert [(each.word, each.start, each.end) for each in all_words(segments)] == [
        ("Dr.", 10.25, 10.3),
        ("Reed", 10.3, 10.7),
        ("came.", 10.7, 10.9),
        ("So", 11.6, 11.7),
        ("yes", 14.0, 14.2),
    ]


@pytest.mark.slow
def test_real_clips_have_few_errors_and_close_times(parakeet, speech):
    reference, transcribed, errors = [], [], []
    for path, truth in timed_clips(speech).items():
        result = transcribe(parakeet, path, words=True)
        reference.append(" ".join(words(" ".join(each[0] for each in truth))))
        transcribed.append(" ".join(words(result.text)))
        errors += boundary_errors(truth, all_words(result.segments))
        assert is_in_order(all_words(result.segments), result.duration)
    assert (jiwer.wer(reference, transcribed) < 0.05, np.median(errors) < 0.1) == (True, True)


@pytest.mark.slow
def test_real_languages_are_named(parakeet, speech):
    for language, row in {row["language"]: row for row in references(speech / "languages")}.items():
        if language not in ("ja", "zh"):
            result = transcribe(parakeet, speech / "languages" / row["file"])
            assert (result.language, result.warnings) == (language, [])


@pytest.mark.slow
def test_sentences_in_other_languages_within_a_window_are_all_kept(parakeet, speech, tmp_path):
    others = [samples_of(speech / "languages" / f"fleurs-{name}.ogg") for name in ("de-000", "es-002")]
    samples = np.concatenate(
        [media.sentence(media.FIRST), others[0], media.sentence(media.SECOND), others[1]]
    )
    transcribed = words(transcribe(parakeet, media.save(tmp_path / "a.wav", samples)).text)
    assert {"weather", "insel", "brother", "funeral"} <= set(transcribed)
