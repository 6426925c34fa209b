"""Word times, speakers by word, and channels, on real recognisers."""

import statistics

import numpy as np
import pytest

from rig import media, talk, words
from rig.timing import all_words, boundary_errors, is_in_order, timed_clips
from rig.units import load, references, run, transcribe, work
from speechfleet.contract import Diarization, Segment, Turn, Word
from speechfleet.contract.words import locate, word_spans
from speechfleet.worker.models.recognition.attribution import Attribution


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("openai/whisper-base", {}),
        ("facebook/wav2vec2-base-960h", {"kind": "transformers"}),
    ],
)
@pytest.mark.slow
def test_each_word_lies_in_its_own_sentence_and_none_in_the_pause(model, options, tmp_path):
    truth = talk.join(
        tmp_path / "a.wav", [(text, media.sentence(text)) for text in (media.FIRST, media.SECOND)], 2
    )
    result = transcribe(load(model, **options), tmp_path / "a.wav", words=True)
    found = all_words(result.segments)
    assert ([each.word for each in found], is_in_order(found, result.duration)) == (result.text.split(), True)
    second = [words(each.word) for each in found].index(["please"])
    for (start, end, _), own in zip(truth, (found[:second], found[second:]), strict=True):
        assert (own[0].start, own[-1].end) == pytest.approx((start + 0.25, end - 0.3), abs=0.3)
    assert "kind" in options or all(0.3 < each.confidence <= 1 for each in found)


def test_words_change_no_text_and_come_only_when_asked(whisper, sample):
    plain, timed = (transcribe(whisper, sample, words=each) for each in (False, True))
    assert (plain.text, all_words(plain.segments)) == (timed.text, [])


def test_word_times_are_near_the_labelled_ones(whisper, speech):
    errors = [
        error
        for path, truth in timed_clips(speech).items()
        for error in boundary_errors(truth, all_words(transcribe(whisper, path, words=True).segments))
    ]
    assert (len(errors) > 280, statistics.median(errors) <= 0.06) == (True, True)


@pytest.mark.parametrize("language", ["de", "ja", "zh"])
def test_words_are_timed_in_other_languages(whisper, speech, language):
    row = next(row for row in references(speech / "languages") if row["language"] == language)
    result = transcribe(whisper, speech / "languages" / row["file"], words=True)
    found = all_words(result.segments)
    assert all(locate([each.word for each in segment.words], segment.text) for segment in result.segments)
    assert (len(found) > 10, is_in_order(found, result.duration)) == (True, True)
    assert 0.06 < statistics.median(each.end - each.start for each in found) < 0.5


@pytest.mark.parametrize(
    "split",
    [["Don't", "—", "stop,", "$5."], ["「東", "京」、", "2020", "年", "に", "iPhone", "を。"], ["น้", "ำ"]],
)
def test_word_is_what_stands_between_spaces_or_one_character(split):
    text = (" " if split[0].isascii() else "").join(split)
    assert [text[first:last] for first, last in word_spans(text)] == split


def test_segment_breaks_where_the_speaker_changes_and_not_for_an_interjection():
    turns = [(0, 3, "a"), (1, 2, "b"), (3.1, 4, "b")]
    attribution = Attribution([Turn(start=start, end=end, speaker=who) for start, end, who in turns])
    found = [Word(word=word, start=at, end=at + 1) for at, word in enumerate("一二三四五")]
    split = attribution.split(Segment(start=0, end=5, text="一二三四五", words=found))
    assert [(each.start, each.end, each.text, each.speaker) for each in split] == [
        (0, 3, "一二三", "a"),
        (3, 5, "四五", "b"),
    ]
    assert [each.speaker for each in all_words(split)] == list("aaabb")


def test_phrase_in_a_short_turn_inside_a_long_one_goes_to_the_short_turns_speaker():
    attribution = Attribution([Turn(start=0, end=6, speaker="a"), Turn(start=1.9, end=4.1, speaker="b")])
    text = "It leaves. Oh, really? At noon."
    found = [Word(word=word, start=at, end=at + 1) for at, word in enumerate(text.split())]
    split = attribution.split(Segment(start=0, end=6, text=text, words=found))
    assert [(each.text, each.speaker) for each in split] == [
        ("It leaves.", "a"),
        ("Oh, really?", "b"),
        ("At noon.", "a"),
    ]


def test_speech_that_the_diarizer_missed_still_has_a_speaker(whisper, sample):
    result = transcribe(whisper, sample, diarize=True, speakers=Diarization(duration=9, turns=[]))
    assert {each.speaker for each in (*result.segments, *all_words(result.segments))} == {"SPEAKER_00"}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    """A stereo call in which the second channel speaks over the first."""
    lines = [talk.line(*each) for each in talk.LINES[:3]]
    left = np.concatenate([lines[0], media.silence(5), lines[2]])
    right = np.concatenate([media.silence(1.5), lines[1]])
    return media.save(
        tmp_path_factory.mktemp("call") / "call.wav", left, np.pad(right, (0, len(left) - len(right)))
    )


@pytest.mark.slow
def test_channels_are_transcribed_apart_and_merged_by_time(whisper, call):
    result = transcribe(whisper, call, split_channels=True, channels=2, words=True)
    assert [each.start for each in result.segments] == sorted(each.start for each in result.segments)
    for name, said in (("CHANNEL_1", ("morning", "coffee")), ("CHANNEL_2", ("station", "minutes"))):
        own = words(" ".join(each.word for each in all_words(result.segments) if each.speaker == name))
        assert all(word in own for word in said)
    assert result.text.index("morning") < result.text.index("station") < result.text.index("coffee")


def test_channels_stream_in_order_once_also_after_a_crash(whisper, call):
    def streamed(done):
        job = work(call, split_channels=True, channels=2)
        job.values = whisper.processor.load(whisper.processor.dump(done))
        return run(whisper, job)[job].segments, job.streamed, job.values

    segments, logged, values = streamed([])
    assert logged == segments == streamed(values[:1])[1] == streamed(values[:-1])[1]
    assert streamed(values)[:2] == (segments, [])


def test_answer_in_a_pause_comes_between_the_words_around_it(whisper, tmp_path):
    first, answer, rest = (
        talk.line(talk.WOMAN, each) for each in ("I would like to buy", "Yes please", "a cup of coffee")
    )
    left = np.concatenate([first, media.silence(2), rest])
    right = np.pad(answer, (len(first) + 4000, len(left) - len(first) - len(answer) - 4000))
    result = transcribe(whisper, media.save(tmp_path / "a.wav", left, right), split_channels=True, channels=2)
    assert [each.speaker[-1] for each in result.segments] == ["1", "2", "1"]


def test_mono_saved_as_stereo_is_read_once(whisper, tmp_path):
    path = media.save(tmp_path / "a.wav", media.speech(), 0.7 * media.speech())
    result = transcribe(whisper, path, split_channels=True, channels=2)
    assert (words(result.text), [each.code for each in result.warnings]) == (
        words(media.TEXT),
        ["channels_alike"],
    )
