import statistics
import tracemalloc

import numpy as np
import pytest

from rig import media, talk
from rig.timing import all_words, boundary_errors, is_in_order, timed_clips
from rig.units import load, references, transcribe
from speechfleet.contract import FleetError
from speechfleet.contract.requests import AlignRequest
from speechfleet.worker.models.align.emissions import Emissions, pack
from speechfleet.worker.models.align.search import align as search


@pytest.fixture(scope="module")
def align():
    unit = load("facebook/wav2vec2-base-960h", "ctc")
    return lambda path, text, **fields: transcribe(unit, path, kind=AlignRequest, text=text, **fields)


def test_boundaries_are_within_30_ms_of_the_labelled_ones(align, speech):
    errors = []
    for path, truth in timed_clips(speech).items():
        result = align(path, " ".join(each[0] for each in truth))
        errors += boundary_errors(truth, all_words(result.segments))
        assert result.warnings == []
    assert statistics.median(errors) <= 0.03


def test_digits_and_symbols_get_a_time_and_keep_their_spelling(align, tmp_path):
    text = "“Dr. Reed” — paid $3,410.75 & left\nin 1984. *** The café was at -7°C, 東"
    media.save(tmp_path / "a.wav", talk.line(talk.WOMAN, text[:-1]))
    result = align(tmp_path / "a.wav", text)
    found = all_words(result.segments)
    assert ([each.word for each in found], is_in_order(found, result.duration)) == (text.split(), True)
    assert all(each.end > each.start for each in found)
    seconds = {each.word: each.end - each.start for each in found}
    assert (seconds["$3,410.75"] > 2, seconds["1984."] > 0.8, seconds["paid"] < 0.6) == (True, True, True)
    assert (result.warnings, [each.text[:3] for each in result.segments]) == ([], ["“Dr", "***"])


@pytest.mark.parametrize(
    "text", ["Nobody expected seven purple elephants to arrive by submarine.", "word " * 3000]
)
def test_text_of_another_recording_is_reported_and_still_timed(align, sample, text):
    result = align(sample, text)
    assert [each.code for each in result.warnings] == ["text_mismatch"]
    assert (len(found := all_words(result.segments)), is_in_order(found, result.duration)) == (
        len(text.split()),
        True,
    )


def test_silence_matches_no_text(align, tmp_path):
    for seconds in (0.01, 3):
        result = align(media.save(tmp_path / "a.wav", media.silence(seconds)), "Hello there")
        assert [each.code for each in result.warnings] == ["text_mismatch"]


def test_missing_and_wrong_sentences_are_reported_where_they_are(align, tmp_path):
    truth, lines = talk.dialogue(tmp_path / "a.wav"), [text for _, text in talk.LINES]
    for second in ("", "Purple elephants often dance beside a quiet ocean."):
        result = align(tmp_path / "a.wav", " ".join([lines[0], second, *lines[2:]]))
        assert result.warnings
        assert all(truth[1][0] - 1 < each.start < each.end < truth[1][1] + 1 for each in result.warnings)
        assert result.segments[-2].start == pytest.approx(truth[2][0], abs=0.3)


def test_short_wrong_sentence_between_real_ones_is_reported(align, speech, tmp_path):
    names = [f"{each}.flac" for each in ("1993-147965-0000", "1089-134691-0001", "1688-142285-0003")]
    truth = talk.join(tmp_path / "a.wav", [(name, talk.read(speech / "clips" / name)) for name in names], 0.6)
    texts = {row["file"]: row["text"] for row in references(speech / "clips")}
    assert align(tmp_path / "a.wav", " ".join(texts[name] for name in names)).warnings == []
    wrong = f"{texts[names[0]]} The cat climbed onto the roof again. {texts[names[2]]}"
    warnings = align(tmp_path / "a.wav", wrong).warnings
    assert {each.code for each in warnings} == {"text_mismatch"}
    assert all(each.start < truth[1][1] and each.end > truth[1][0] for each in warnings)


def test_labels_and_notes_of_a_script_take_no_time_from_speech(align, tmp_path):
    (_, first), (_, second) = talk.LINES[:2]
    clips = [talk.line(*talk.LINES[0]), media.hiss(6), talk.line(*talk.LINES[1])]
    truth = talk.join(tmp_path / "a.wav", list(enumerate(clips)), 0.1)
    result = align(tmp_path / "a.wav", f"ANN: {first}\n[Applause]\nBO: {second}")
    found = {each.word: each for each in all_words(result.segments)}
    assert (result.warnings, is_in_order(all_words(result.segments), result.duration)) == ([], True)
    assert found["BO:"].start == found["BO:"].end == pytest.approx(truth[2][0], abs=0.3)
    assert truth[0][1] - 0.5 < found["[Applause]"].start < found["[Applause]"].end < truth[2][0] + 0.3
    assert [each.text[:4] for each in result.segments] == ["ANN:", "[App", "BO: "]


def test_words_in_brackets_that_are_read_aloud_keep_their_times(align, tmp_path):
    media.save(
        tmp_path / "a.wav", talk.line(talk.WOMAN, text := "Note: the train (which was late) has left.")
    )
    assert all(
        each.end > each.start and each.confidence > 0.3
        for each in all_words(align(tmp_path / "a.wav", text).segments)
    )


def test_language_that_the_model_lacks_is_refused(align, sample):
    for text, fields in (("Привет, как дела?", {}), ("Guten Morgen", {"language": "German"})):
        with pytest.raises(FleetError, match="unsupported_language"):
            align(sample, text, **fields)


def test_speech_in_a_language_that_the_model_lacks_is_reported(align, speech):
    for language in ("de", "es", "fr"):
        row = next(row for row in references(speech / "languages") if row["language"] == language)
        (warning,) = align(speech / "languages" / row["file"], row["text"]).warnings
        assert "isn't in the language 'en'" in warning.message


def test_words_keep_their_times_across_parts(align, tmp_path):
    truth = talk.dialogue(tmp_path / "a.wav", times=2, gap=9)
    result = align(tmp_path / "a.wav", " ".join(text for _, text in talk.LINES * 2))
    assert [each.start for each in result.segments] == pytest.approx([start for start, *_ in truth], abs=0.3)


@pytest.mark.parametrize(("matches", "count"), [(True, 9000), (False, 1500)])
@pytest.mark.slow
def test_hour_is_searched_in_bounded_memory(matches, count):
    """The hour has a five-letter word every 0.4 s, so a single Viterbi table for it would take 16 GB."""
    dice = np.random.default_rng(0)
    spelt = dice.integers(2, 30, (count, 5))
    best = np.zeros((count, 20), int)
    best[:, 2:12:2] = spelt
    runs = [
        (20 * at, pack(np.log(np.eye(30) + 1e-4)[best[at : at + 100].reshape(-1)]))
        for at in range(0, count, 100)
    ]
    written = (spelt if matches else dice.integers(2, 30, (count, 5))).tolist()
    tracemalloc.start()
    placed = list(search(written, Emissions.unpack(runs, 20 * count, 0), [0, 1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 60 * 2**20, len(placed)) == (True, count)
    assert not matches or [(each.first, each.last) for each in placed] == [
        (20 * at + 2, 20 * at + 11) for at in range(count)
    ]
