"""Word errors, and a unit's summary."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.client.evaluation.results import FileScore, summarise
from speechfleet.client.evaluation.scoring import error_rate, score


@pytest.mark.parametrize(
    ("reference", "transcript", "language", "words", "errors"),
    [
        ("MISTER SMITH DON’T PAY TWENTY FIVE DOLLARS", "Mr. Smith, um, don't pay $25.", None, 6, 0),
        ("the colour red", "The color, bread!", "en", 3, 1),
        ("Es ist schön um acht.", "es ist schon acht", None, 5, 2),
        ("今日は晴れです。", "今日は 雨です", None, 7, 2),
        ("今日は晴れです。", "今日は 雨です", "ja", 7, 2),
        ("मेरा नाम", "मेरी नाम", "hi", 2, 1),
        ("", "thank you", None, 0, 2),
        ("thank you", "", None, 2, 2),
        ("...", "", None, 0, 0),
    ],
)
def test_errors_are_counted_after_normalising(reference, transcript, language, words, errors):
    found = score(reference, transcript, language)
    assert (found.words, found.errors) == (words, errors)


def test_neighbouring_errors_are_one_difference():
    found = score("we took the old ferry back to town", "we took the canoe back to town today", "en")
    assert [tuple(each.model_dump().values()) for each in found.differences] == [
        ("we took the", "old ferry", "canoe"),
        ("back to town", "", "today"),
    ]


def test_long_file_counts_for_more_than_a_short_one():
    assert error_rate([score("yes", "no", "en"), score("go " * 9, "go " * 9, "en")]) == 10


_AWKWARD = st.sampled_from(
    ["point", "double", "minus", "and", "a half", "hundred", "oh", "$", "1.5", "²", "٣", "per"]
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(_AWKWARD | st.text(max_size=4)).map(" ".join), st.sampled_from([None, "en", "th"]))
def test_any_text_matches_itself(text, language):
    assert score(text, text, language).errors == 0


def test_rate_is_of_the_files_that_were_timed_and_workers_are_rounded_up():
    def file(**fields):
        return FileScore(**dict(score("a b", "a c", "de")), row=1, file="a.wav", **fields)

    scores = [
        file(audio_seconds=30, busy_seconds=1),
        file(audio_seconds=10, busy_seconds=3),
        file(audio_seconds=99),
    ]
    assert summarise("asr", scores, 0, 240).audio_seconds_per_second == 10
    assert [summarise("asr", scores, 0, hours).workers for hours in (None, 1, 240, 241)] == [None, 1, 1, 2]
    assert summarise("asr", scores[2:], 0, 240).workers is None
