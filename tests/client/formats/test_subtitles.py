import html
import itertools
import math
import re
from random import Random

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


def cues(segments, format="srt", duration=0, **options):
    """Render the segments, and parse each cue back into its start, end and lines."""
    found = []
    written = render(Transcript(text="", segments=segments, duration=duration), format, **options)
    for block in written.split("\n\n")[format == "vtt" : -1]:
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
    assert cues([segment("one two three four five six", pause_before="four")]) == [
        (0, 0.9, ["one two three"]),
        (2.4, 3.3, ["four five six"]),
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
        ["- A: aaa bbb ccc ddd eee", "- B: Right."],
        ["A: fff ggg hhh iii jjj"],
    ]


def test_label_with_no_room_beside_it_gets_a_cue_of_its_own():
    found = cues([segment("Unfortunately nobody", 2, "SPEAKER_00")], max_line_chars=20, max_lines=1)
    assert found[0] == (1.5, 2.334, ["SPEAKER_00:"])


def test_short_cue_is_lengthened_into_the_pause():
    assert cues([segment("Right,", 1), segment("so we begin.", 2.5)])[0] == (1, 1.834, ["Right,"])


def test_fast_cue_stays_until_it_can_be_read():
    assert cues([segment("Incomprehensibly internationalised", 1)])[0][:2] == (1, 2.701)


def test_cue_stays_through_a_pause_that_would_flicker():
    assert cues([segment("We are all here.", 0), segment("So we can begin.", 1.5)])[0][1] == 1.416


def test_short_sentences_are_joined():
    assert [lines for *_, lines in cues([segment("Yes.", 0), segment("Of course.", 0.3)])] == [
        ["Yes. Of course."]
    ]


def test_two_speakers_share_a_cue_when_neither_has_time_alone():
    segments = [segment("Ready?", 0, "A"), segment("Yes.", 0.4, "B")]
    assert cues(segments)[0][2] == ["- A: Ready?", "- B: Yes."]
    assert cues(segments, speaker_labels=False)[0][2] == ["- Ready?", "- Yes."]
    assert cues(segments, "vtt")[0][2] == ["<v A>- Ready?</v>", "<v B>- Yes.</v>"]


def test_last_cue_ends_with_the_recording():
    assert cues([segment("Bye.", 9.6)], duration=10) == [(9.166, 10, ["Bye."])]


def test_few_words_in_a_long_segment_with_no_word_times_are_one_cue():
    assert cues([Segment(start=0, end=30, text="Thank you all.")]) == [(0, 7, ["Thank you all."])]


def conversation(seed, timed):
    """Three speakers at 10 to 25 characters a second, with short replies, pauses and some overlap."""
    random = Random(seed)
    segments, clock, free_at = [], 1.0, {}
    for turn in range(40):
        speaker = random.choice("ABC")
        clock = max(clock + random.choice([-1, 0, 0, 0.1, 0.3, 0.6, 1.2, 4]), free_at.get(speaker, 0))
        pace = random.uniform(10, 25)
        words = []
        for number in range(random.choice([1, 1, 2, 5, 12, 40])):
            word = f"{speaker.lower()}{turn}x{number}{random.choice(['', '', '', ',', '.'])}"
            words.append(Word(word=word, start=clock, end=(clock := clock + (len(word) + 1) / pace)))
        free_at[speaker] = clock
        text = " ".join(each.word for each in words)
        segments.append(Segment(start=words[0].start, end=clock, text=text, speaker=speaker, words=words))
    starts = {word.word: word.start for each in segments for word in each.words}
    return [each if timed else each.model_copy(update={"words": []}) for each in segments], starts


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("timed", [True, False])
def test_conversations_follow_the_rules(timed, labels):
    for seed in range(25):
        segments, starts = conversation(seed, timed)
        found = cues(segments, speaker_labels=labels)
        shown = [re.findall(r"[abc]\d+x\S+", " ".join(lines)) for *_, lines in found]
        for speaker in "abc":
            own = [word for word in itertools.chain(*shown) if word[0] == speaker]
            assert own == [word for word in starts if word[0] == speaker]
        next_starts = [*(start for start, *_ in found[1:]), math.inf]
        for (start, end, lines), words, next_start in zip(found, shown, next_starts, strict=True):
            assert len(lines) <= 2
            assert max(map(len, lines)) <= 42
            assert 5 / 6 <= end - start <= 7.0001
            assert next_start - end >= 2 / 24
            has_room = next_start - end > 0.085
            assert not (has_room and len(" ".join(lines)) / (end - start) > 20)
            assert -0.7 <= start - starts[words[0]] <= 2.5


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
        [html.unescape(re.sub("</?v.*?>", "", line)) if format == "vtt" else line for line in own]
        for *_, own in found
    ]
    assert all(0 < len(lines) <= height and all(0 < len(line) <= width for line in lines) for lines in shown)
    assert all(start < end for start, end, _ in found)
    assert all(one[1] <= other[0] for one, other in itertools.pairwise(found))
    letters = [
        re.sub(r"[\sAB:-]", "", "".join(texts))
        for texts in (map("".join, shown), (each.text for each in segments))
    ]
    assert sorted(letters[0]) == sorted(letters[1])
