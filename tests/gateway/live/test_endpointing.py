"""Cutting live sound into turns, with the real voice activity model, and deltas that are never taken back."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig import media
from speechfleet.gateway.live import load
from speechfleet.gateway.live.deltas import Deltas
from speechfleet.gateway.live.utterances import TurnEnded, TurnRules, TurnStarted, Utterance, Utterances
from speechfleet.gateway.live.vad import VoiceActivity


def pcm(samples):
    return (samples.clip(-1, 1) * 32_767).astype("<i2").tobytes()


def cut(sound, rules=None, hear=None, size=3_201):
    cutter = Utterances(media.RATE, rules or TurnRules(0.6), hear or VoiceActivity())
    return [each for at in range(0, len(sound), size) for each in cutter.add(sound[at : at + size])], cutter


def spoken(text):
    """Without the silence around it."""
    loud = np.flatnonzero(abs(sound := media.sentence(text)) > 0.05 * sound.max())
    return sound[loud[0] : loud[-1]]


def finals(found):
    return [each for each in found if isinstance(each, Utterance) and each.is_final]


def music(seconds, level):
    """Chords that are struck twice a second, and die away."""
    time = np.arange(round(seconds * media.RATE)) / media.RATE
    pitch = 220 * 2 ** (np.random.default_rng(0).integers(0, 12, 99)[(2 * time).astype(int)] / 12)
    notes = sum(np.sin(2 * np.pi * pitch * ratio * time) for ratio in (1, 1.25, 1.5, 2))
    return level * notes * np.exp(-6 * (time % 0.5))


def test_turns_are_found_in_quiet_speech_and_over_noise_and_music():
    first, second = spoken(media.FIRST), spoken(media.SECOND)
    clean = np.concatenate([media.silence(3), first, media.silence(2), second, media.silence(2)])
    seconds, level = len(clean) / media.RATE, first.std()
    ends = [3 + len(first) / media.RATE, seconds - 2]
    for sound in (
        clean,
        clean / 100,
        clean + media.hiss(seconds, level / 3),
        clean + music(seconds, level / 2),
    ):
        found, _ = cut(pcm(sound))
        assert [each.end for each in finals(found)] == pytest.approx(ends, abs=0.4)
        starts = [each.at for each in found if isinstance(each, TurnStarted)]
        assert starts == pytest.approx([2.5, ends[0] + 1.5], abs=0.3)


def test_silence_noise_music_and_a_click_are_no_speech_and_take_no_memory():
    click = np.concatenate([media.silence(3), media.hiss(0.02, 0.2), media.silence(3)])
    for sound in (click, media.hiss(20), music(20, 0.2)):
        found, cutter = cut(pcm(sound))
        assert (found, len(cutter._frames) <= 16 + 8) == ([], True)


def test_final_utterance_was_asked_for_at_the_start_of_its_pause():
    found, _ = cut(pcm(np.append(media.sentence(media.FIRST), media.silence(1))))
    *_, ahead, final, ended = found
    assert (ahead.is_final, ahead.is_settled, ahead.sound) == (False, True, final.sound)
    assert ended == TurnEnded(0, pytest.approx(final.end + 0.6, abs=0.04), True)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(3, 900), st.integers(1, 40)), max_size=5),
    st.sampled_from([None, 0, 0.3, 1]),
)
def test_every_frame_of_speech_is_in_exactly_one_utterance_of_bounded_length(runs, pause):
    marks = [mark for speech, quiet in runs for mark in [1] * speech + [0] * quiet]
    sound = b"".join(bytes([mark]) * 1024 for mark in marks)
    found, cutter = cut(sound, TurnRules(pause), lambda frame: frame[0], 100_001)
    found += cutter.commit()
    assert b"".join(each.sound for each in finals(found)).count(1) == sound.count(1)
    assert all(each.seconds < 26 for each in finals(found))
    partials = [each for each in found if isinstance(each, Utterance) and not each.is_final]
    assert all(
        each.end <= final.end for each in partials for final in finals(found) if final.start == each.start
    )
    turns = [each.turn for each in found]
    assert turns == sorted(turns)


def test_without_turn_detection_sound_that_seems_no_speech_is_still_sent():
    found, cutter = cut(sound := pcm(media.hiss(30)), TurnRules(None, lead=10), lambda _: 0)
    assert b"".join(each.sound for each in finals([*found, *cutter.commit()])) == sound
    assert cut(bytes(len(sound)), TurnRules(None, lead=10), lambda _: 0)[0] == []


def test_turn_that_follows_a_clear_in_mid_speech_has_its_whole_length():
    _, cutter = cut(bytes(20 * 32_000), hear=lambda _: 1)
    cutter.clear()
    assert finals(cutter.add(bytes(20 * 32_000))) == []


@pytest.mark.parametrize(
    ("partials", "final", "deltas"),
    [
        (
            ["I see the", "I see the sea and", "I see the sea, and you"],
            "I see the sea, and you.",
            ["I see the", " sea", ", and you."],
        ),
        (
            ["Ice cream is so good", "Ice cream is so good"],
            "Icecream is so good!",
            ["Ice cream is", " so good!"],
        ),
        (
            ["It is twenty five dollars for the"] * 2,
            "It is $25 for the hour.",
            ["It is twenty five dollars", " for the hour."],
        ),
        (["今天很好，我们去公园"] * 2, "今天很好我们去公园吃饭。", ["今天很好，我们去", "公园吃饭。"]),
        (["We a b c", "We a b c"], "", ["We a"]),
        (["Thanks for watching", "Two of them"], "Two of them.", ["Two of them."]),
    ],
)
def test_words_that_two_partial_texts_agree_on_are_given_early_and_once(partials, final, deltas):
    text = Deltas()
    assert list(filter(None, [*map(text.after_partial, partials), text.after_final(final)])) == deltas
    assert (text.after_final("Next."), text.text) == (" Next.", "".join(deltas) + " Next.")


def test_room_for_partial_texts_goes_when_jobs_are_slow_and_comes_back(monkeypatch):
    unit, now = load.UnitLoad(), [0]
    monkeypatch.setattr(load.time, "monotonic", lambda: now[0])

    def has_room_beside_a_job(seconds):
        with unit.job():
            now[0] += seconds
            return unit.has_room

    assert [has_room_beside_a_job(1), has_room_beside_a_job(1), unit.has_room] == [True, False, True]
    assert [has_room_beside_a_job(0.1) for _ in range(8)][-1]
