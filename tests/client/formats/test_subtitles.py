import html
import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.client import render
from speechfleet.contract import Diarization, Segment, Transcript, Turn, Word
from speechfleet.contract.words import word_spans


def segment(text, start=0.0, speaker=None, pause_before=None, timed=True):
    words, clock = [], start
    for first, last in word_spans(text):
        clock += 1.5 * (text[first:last] == pause_before)
        words.append(Word(word=text[first:last], start=clock, end=(clock := clock + 0.3)))
    return Segment(start=start, end=clock, text=text, speaker=speaker, words=words if timed else [])


def cues(segments, format="srt", **limits):
    """Render the segments, and parse each cue back into its start, end and lines."""
    found = []
    for block in render(Transcript(text="", segments=segments), format, **limits).split("\n\n")[
        format == "vtt" : -1
    ]:
        times, *lines = block.split("\n")[format == "srt" :]
        clocks = [re.split("[:,.]", each) for each in times.split(" --> ")]
        found.append(
            (*(3600 * int(h) + 60 * int(m) + int(s) + int(ms) / 1000 for h, m, s, ms in clocks), lines)
        )
    return found


def test_cues_and_lines_break_at_punctuation():
    text = "When the rain had stopped, we walked down to the harbour. Nobody was there, so we went home."
    assert [lines for *_, lines in cues([segment(text)])] == [
        ["When the rain had stopped,", "we walked down to the harbour."],
        ["Nobody was there, so we went home."],
    ]


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("width", range(9, 17))
def test_japanese_lines_break_between_words(width, timed):
    phrases = ["今日は", "天気が", "良いので、", "図書館で", "コンピューターの", "勉強を", "しました。"]
    lines = [
        line
        for *_, own in cues([segment("".join(phrases), timed=timed)], max_line_chars=width)
        for line in own
    ]
    assert "".join(lines) == "".join(phrases)
    assert set(itertools.accumulate(map(len, lines))) <= set(itertools.accumulate(map(len, phrases)))


def test_cue_ends_at_a_pause_and_takes_its_words_times():
    assert cues([segment("one two three four", pause_before="three")]) == [
        (0, 0.6, ["one two"]),
        (2.1, 2.7, ["three four"]),
    ]


def test_script_without_spaces_gets_none_and_no_line_begins_with_its_punctuation():
    text = "今日は天気がいいので、市場まで歩きます。駅の前で会いましょう。"
    for timed in (True, False):
        lines = [
            line
            for *_, own in cues([segment(text, timed=timed)], max_line_chars=12, max_lines=1)
            for line in own
        ]
        assert lines == ["今日は天気がいいので、", "市場まで歩きます。", "駅の前で会いましょう。"]


def test_speakers_are_shown_as_text_in_each_format():
    segments = [segment("Hi.", 0, "=<Ann>"), segment("Yes.", 1, "=<Ann>"), segment("No.", 2, "Bo\nLee")]
    transcript = Transcript(text="Hi. Yes. No.", segments=segments)
    assert [lines for *_, lines in cues(segments)] == [["=<Ann>: Hi."], ["Yes."], ["Bo Lee: No."]]
    assert cues(segments, "vtt")[1][2] == ["<v =&lt;Ann&gt;>Yes."]
    assert render(transcript, "text") == "=<Ann>: Hi. Yes.\nBo Lee: No.\n"
    assert render(transcript, "tsv").splitlines()[:2] == [
        "start\tend\ttext\tspeaker",
        "0.000\t0.300\tHi.\t'=<Ann>",
    ]
    turns = Diarization(duration=3, turns=[Turn(start=0.5, end=2, speaker="Bo Lee")])
    assert render(turns, "rttm", name="a call") == "SPEAKER a_call 1 0.500 1.500 <NA> <NA> Bo_Lee <NA> <NA>\n"


@pytest.mark.parametrize("timed", [True, False])
def test_speaker_who_is_interrupted_goes_on_and_is_named_again(timed):
    segments = [
        segment("aaa bbb ccc ddd eee fff ggg hhh iii jjj", 0, "A", timed=timed),
        segment("Right.", 1.1, "B"),
    ]
    found = cues(segments)
    assert [lines for *_, lines in found] == [
        ["A: aaa bbb ccc ddd"],
        ["B: Right."],
        ["A: eee fff ggg hhh iii jjj"],
    ]
    assert [(start, end) for start, end, _ in found] == [(0, 1.1), (1.1, 1.4), (1.4, 3)]


def test_label_with_no_room_beside_it_is_shown_long_enough_to_read():
    found = cues([segment("Unfortunately nobody", 0, "SPEAKER_00")], max_line_chars=20, max_lines=1)
    assert found[0] == (0, 0.7, ["SPEAKER_00:"])


def test_turn_in_a_script_without_spaces_gets_none():
    segments = [segment("完工。", 0, "A"), segment("但直到", 1, "A"), segment("OK", 2, "A")]
    assert render(Transcript(text="", segments=segments), "text") == "A: 完工。但直到 OK\n"


BITS = st.sampled_from(["a ", "word ", "end. ", "so, ", "x" * 30 + " ", "日本", "。", "<&> ", "\n\n"])
SEGMENTS = st.builds(
    segment,
    st.lists(BITS, max_size=25).map("".join),
    st.integers(0, 40).map(lambda quarters: quarters / 4),
    st.sampled_from([None, "A", "B B"]),
    st.sampled_from([None, "word"]),
    st.booleans(),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(
    st.lists(SEGMENTS, max_size=4),
    st.sampled_from([1, 7, 20, 42]),
    st.integers(1, 3),
    st.sampled_from(["srt", "vtt"]),
)
def test_cues_keep_the_limits_and_all_the_text_and_never_overlap(segments, width, height, format):
    found = cues(segments, format, max_line_chars=width, max_lines=height)
    shown = [
        [html.unescape(re.sub("^<v .*?>", "", line)) if format == "vtt" else line for line in own]
        for *_, own in found
    ]
    assert all(0 < len(lines) <= height and all(0 < len(line) <= width for line in lines) for lines in shown)
    assert all(start < end for start, end, _ in found)
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(found))
    letters = [
        re.sub(r"[\sAB:]", "", "".join(texts))
        for texts in (map("".join, shown), (each.text for each in segments))
    ]
    assert sorted(letters[0]) == sorted(letters[1])
