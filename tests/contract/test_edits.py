import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechfleet.contract import Diarization, FleetError, Segment, Speech, Transcript, Turn, Word
from speechfleet.contract.edits import Edit, apply_edit
from speechfleet.contract.results import Generation, MemoryUse
from speechfleet.contract.words import join_texts, locate, word_spans


def transcript(*texts, speakers=None, timed=True):
    """A segment for each text. Word number n lasts from n to n + 0.8 s."""
    segments, clock = [], itertools.count()
    for text, speaker in itertools.zip_longest(texts, speakers or ()):
        words = [
            Word(word=text[first:last], start=start, end=start + 0.8, confidence=0.5, speaker=speaker)
            for (first, last), start in zip(word_spans(text), clock, strict=False)
        ]
        span = {"start": words[0].start, "end": words[-1].end}
        segments.append(Segment(**span, text=text, speaker=speaker, words=words if timed else []))
    return Transcript(text=join_texts(texts), segments=segments)


def edited(before, **fields):
    return apply_edit(before, Edit.parse(fields)).transcript


def times(result):
    return [(word.word, word.start, word.end) for segment in result.segments for word in segment.words]


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    ("text", "replace", "expected"),
    [
        ("The cat, (cat) and cats scatter.", {"cat": "dog"}, "The dog, (dog) and cats scatter."),
        ("Teh end of teh day.", {"teh": "the"}, "The end of the day."),
        ("Will will go.", {"Will": "Bill"}, "Bill will go."),
        ("Eye phone and EYE PHONE", {"eye phone": "iPhone"}, "iPhone and iPhone"),
        ("And I think so.", {"i": "we"}, "And we think so."),
        ("TEH END", {"teh": "the"}, "THE END"),
        ("Jon's Jon-like l'Jon O'Jon", {"Jon": "John"}, "John's John-like l'John O'Jon"),
        ("Don, don't. I don’t.", {"don": "Dawn", "i don't": "no"}, "Dawn, don't. No."),
        ("5 or 3.5 or 5,000", {"5": "five"}, "five or 3.5 or 5,000"),
        ("Ann met Bo.", {"Ann": "Bo", "Bo": "Ann"}, "Bo met Ann."),
        ("new york and new", {"new": "old", "new york": "NYC"}, "NYC and old"),
        ("a.b axb C++ R&D & co", {"a.b": r"\1", "c++": "$0", "&": "and"}, r"\1 axb $0 R&D and co"),
        ("My name is [NAME].", {"name": "alias"}, "My alias is [NAME]."),
        ("his/her", {"his": "my own", "her": "your"}, "my own/your"),
        ("cafe\u0301 cafe", {"café": "bar"}, "bar cafe"),
        ("कम कमी", {"कम": "ज़्यादा"}, "ज़्यादा कमी"),
        ("我们在北京开会。", {"北京": "上海市"}, "我们在上海市开会。"),
        ("用iphone拍照", {"iphone": "iPhone 15"}, "用iPhone 15拍照"),
        ("Um, uh, so we, um, go, um.", {"um": "", "uh": ""}, "So we, go."),
        ('Yes. Um. "Um, no" (um) uh-huh', {"um": "", "uh": ""}, 'Yes. "No" uh-huh'),
        ("那个，我们那个开会。", {"那个": ""}, "我们开会。"),
    ],
)
def test_replacing(text, replace, expected, timed):
    result = edited(transcript(text, timed=timed), replace=replace)
    assert result.text == result.segments[0].text == expected
    words = [word for word, *_ in times(result)]
    assert locate(words, expected) if timed else not words


def test_more_or_fewer_words_share_the_old_span_and_others_are_untouched():
    before = transcript("we use speech fleet at ab")
    after = edited(before, replace={"speech fleet": "speechfleet", "ab": "a bcd"})
    assert times(after)[2:] == [("speechfleet", 2, 3.8), ("at", 4, 4.8), ("a", 5, 5.2), ("bcd", 5.2, 5.8)]
    assert after.segments[0].words[:2] == before.segments[0].words[:2]
    assert before == transcript("we use speech fleet at ab")


def test_phrase_is_found_across_a_border_between_segments():
    before = transcript("we use speech", "fleet. It works.")
    joined = edited(before, replace={"speech fleet": "speechfleet"})
    assert [(each.start, each.end, each.text) for each in joined.segments] == [
        (0, 3.8, "we use speechfleet."),
        (3.8, 5.8, "It works."),
    ]
    as_many = edited(before, replace={"speech fleet": "peach feet"})
    assert [each.text for each in as_many.segments] == ["we use peach", "feet. It works."]


def test_phrase_is_one_speakers():
    before = transcript("speech", "fleet", speakers="AB")
    assert edited(before, replace={"speech fleet": "x"}) == before
    interrupted = transcript("speech", "Mm.", "fleet", speakers="ABA")
    interrupted.segments[2].start = 1
    assert edited(interrupted, replace={"speech fleet": "x"}).text == "x Mm."


def test_segment_that_loses_all_its_words_goes():
    before = transcript("One.", "Um.", "Two.", "Three.")
    after = edited(before, replace={"um": ""}, segments={"3": " "})
    assert (after.text, len(after.segments)) == ("One. Two.", 2)


def test_retyped_segment_keeps_the_times_of_the_words_that_stay():
    after = edited(
        transcript("so we go their now"), segments={0: "We all go there, now."}, replace={"go": "x"}
    )
    assert after.text == "We all go there, now."
    assert times(after) == [
        ("We", 1, 1.8),
        ("all", 1.8, 2),
        ("go", 2, 2.8),
        ("there,", 3, 3.8),
        ("now.", 4, 4.8),
    ]


def test_speakers_are_swapped_or_merged_in_segments_and_words():
    before = transcript("a", "b", "c", speakers="ABC")
    result = apply_edit(before, Edit.parse({"speakers": {"A": "B", "B": "A", "C": "A", "D": "E"}}))
    assert [(each.speaker, each.words[0].speaker) for each in result.transcript.segments] == [
        ("B", "B"),
        ("A", "A"),
        ("A", "A"),
    ]
    assert result.counts.speakers == {"A": 1, "B": 1, "C": 1}


def test_counts_say_what_was_not_found():
    edit = Edit.parse({"replace": {"a": "b", "c": "d"}, "speakers": {"A": "B"}})
    counts = apply_edit(transcript("a a", "A"), edit).counts
    assert (counts.replace, counts.unmatched(edit)) == ({"a": 3}, ["c", "A"])


@pytest.mark.parametrize("segments", [[], transcript("Jon left").segments])
def test_text_that_was_changed_by_hand_is_corrected_and_not_lost(segments):
    assert (
        edited(Transcript(text="Jon has left", segments=segments), replace={"Jon": "Jo"}).text
        == "Jo has left"
    )


def answer(text, data=None):
    memory = MemoryUse(allocated=0, reserved=0, peak=0)
    counts = {"input_tokens": 1, "new_tokens": 1, "latency": 0, "attempts": [], "memory": memory}
    flags = {"use_cache": True, "fallback_used": False, "finish_reason": "stop"}
    return Generation(text=text, raw_text=text, data=data, **counts, **flags)


def test_steps_results_are_corrected_or_marked():
    before = transcript("Call Jon.", "Yes.", speakers=["SPEAKER_00", "A"])
    data = {"Jon": ["Jon", 1]}
    before.then = [
        answer("A summary:\n\n- SPEAKER_00 calls Jon."),
        answer(json.dumps(data), data),
        Diarization(duration=1, turns=[Turn(start=0, end=1, speaker="A")]),
        Speech(audio="a.wav", duration=1, sample_rate=8000, format="wav"),
    ]
    after = edited(before, replace={"Jon": 'J "o" n'}, speakers={"SPEAKER_00": "Ann", "A": "Bo"})
    summary, fields, turns, speech = after.then
    assert summary.text == 'A summary:\n\n- Ann calls J "o" n.'
    assert fields.data == json.loads(fields.text) == {"Jon": ['J "o" n', 1]}
    assert turns.turns[0].speaker == "Bo"
    assert (summary.warnings, [each.code for each in speech.warnings]) == ([], ["made_before_edit"])
    assert edited(before, segments={0: "Hi."}).then[0].warnings == speech.warnings


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "nothing to change"),
        ({"speaker": {"a": "b"}}, "speaker: Extra"),
        ({"replace": {" ": "b"}}, "can't be empty"),
        ({"replace": {"a": None}}, "must be text"),
        ({"replace": {"a": "b" * 201}}, "limit of 200"),
        ({"replace": dict.fromkeys(map(str, range(10_001)), "a")}, "at most 10000"),
        ({"speakers": {"A": ""}}, "can't be empty"),
        ({"segments": {-1: "a"}}, "greater than or equal to 0"),
        ({"segments": {0: "a" * 2001}}, "limit of 2,000"),
        ({"segments": {1: "a"}}, "no segment 1"),
    ],
)
def test_bad_edit_is_refused(fields, reason):
    with pytest.raises(FleetError, match=f"invalid_request.*{reason}"):
        edited(transcript("a"), **fields)


def test_edit_cannot_grow_a_text_without_bound():
    with pytest.raises(FleetError, match="too_large"):
        edited(transcript("a " * 30_000, timed=False), replace={"a": "b" * 200})


BITS = st.sampled_from(["a ", "A ", "b, ", "a-b ", "c. ", '"a ', 'b" ', "(c) ", "日", "本。", "— ", "a's "])
TEXTS = st.lists(BITS, min_size=1, max_size=8).map(lambda bits: "".join(bits).strip())
PHRASES = st.sampled_from(["a", "b", "a b", "c", "a a", "日", "日本", "—", "c. a"])


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.lists(TEXTS, min_size=1, max_size=4),
    st.dictionaries(PHRASES, PHRASES | st.sampled_from(["", "x y z"]), min_size=1),
    st.dictionaries(st.just(0), TEXTS),
)
def test_text_segments_and_words_stay_in_step(texts, replace, segments):
    before = transcript(*texts)
    after = edited(before, replace=replace, segments=segments)
    assert locate([each.text for each in after.segments], after.text) is not None
    for segment in after.segments:
        assert locate([word.word for word in segment.words], segment.text)
    edges = [
        edge
        for segment in after.segments
        for edge in (
            segment.start,
            *(at for word in segment.words for at in (word.start, word.end)),
            segment.end,
        )
    ]
    assert edges == sorted(edges)
    assert all(0 <= edge <= before.segments[-1].end for edge in edges)
