"""Cutting live audio into turns and utterances, with the real VAD and with fake ones."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig import media
from speechfleet.gateway.live.endpointing import Endpointer, LiveUtterance, TurnEnded, TurnRules, TurnStarted
from speechfleet.gateway.live.vad import LiveVad


def pcm(samples):
    return (samples.clip(-1, 1) * 32_767).astype("<i2").tobytes()


def feed(endpointer, audio, vad=None, size=3_201):
    """`vad` gives a frame's probability of speech, in place of the real VAD."""
    frames = [each for at in range(0, len(audio), size) for each in endpointer.split(audio[at : at + size])]
    probabilities = list(map(vad, frames)) if vad else asyncio.run(LiveVad().probabilities(frames))
    return list(endpointer.add(frames, probabilities))


def cut(audio, rules=None, vad=None, size=3_201):
    endpointer = Endpointer(media.RATE, rules or TurnRules(0.6))
    return feed(endpointer, audio, vad, size), endpointer


def spoken(text):
    """A spoken sentence, trimmed of the silence around it."""
    audio = media.sentence(text)
    loud = np.flatnonzero(abs(audio) > 0.05 * audio.max())
    return audio[loud[0] : loud[-1]]


def finals(found):
    return [each for each in found if isinstance(each, LiveUtterance) and each.is_final]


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
    for audio in (
        clean,
        clean / 100,
        clean + media.hiss(seconds, level / 3),
        clean + music(seconds, level / 2),
    ):
        found, _ = cut(pcm(audio))
        assert [each.end for each in finals(found)] == pytest.approx(ends, abs=0.4)
        starts = [each.at_seconds for each in found if isinstance(each, TurnStarted)]
        assert starts == pytest.approx([2.5, ends[0] + 1.5], abs=0.3)


def test_silence_noise_music_and_a_click_are_no_speech_and_take_no_memory():
    click = np.concatenate([media.silence(3), media.hiss(0.02, 0.2), media.silence(3)])
    for audio in (click, media.hiss(20), music(20, 0.2)):
        found, endpointer = cut(pcm(audio))
        assert found == []
        assert len(endpointer._frames) <= 16 + 8


def test_final_utterance_was_sent_ahead_at_the_start_of_its_pause():
    found, _ = cut(pcm(np.append(media.sentence(media.FIRST), media.silence(1))))
    *_, ahead, final, ended = found
    assert not ahead.is_final
    assert ahead.ends_in_pause
    assert ahead.audio == final.audio
    assert ended == TurnEnded(0, pytest.approx(final.end + 0.6, abs=0.04), True)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(3, 900), st.integers(1, 40)), max_size=5),
    st.sampled_from([None, 0, 0.3, 1]),
)
def test_every_frame_of_speech_is_in_exactly_one_utterance_of_bounded_length(runs, pause):
    marks = [mark for speech, quiet in runs for mark in [1] * speech + [0] * quiet]
    audio = b"".join(bytes([mark]) * 1024 for mark in marks)
    found, endpointer = cut(audio, TurnRules(pause), lambda frame: frame[0], 100_001)
    found += endpointer.commit()
    assert b"".join(each.audio for each in finals(found)).count(1) == audio.count(1)
    assert all(each.audio_seconds < 26 for each in finals(found))
    partials = [each for each in found if isinstance(each, LiveUtterance) and not each.is_final]
    assert all(
        each.end <= final.end for each in partials for final in finals(found) if final.start == each.start
    )
    turns = [each.turn for each in found]
    assert turns == sorted(turns)


def test_without_turn_detection_audio_that_seems_no_speech_is_still_sent():
    audio = pcm(media.hiss(30))
    found, endpointer = cut(audio, TurnRules(None, preroll_seconds=10), lambda _: 0)
    assert b"".join(each.audio for each in finals([*found, *endpointer.commit()])) == audio
    assert cut(bytes(len(audio)), TurnRules(None, preroll_seconds=10), lambda _: 0)[0] == []


def test_turn_that_follows_a_clear_in_mid_speech_has_its_whole_length():
    _, endpointer = cut(bytes(20 * 32_000), vad=lambda _: 1)
    endpointer.clear()
    assert finals(feed(endpointer, bytes(20 * 32_000), lambda _: 1)) == []
