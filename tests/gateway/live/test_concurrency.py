"""Shedding partial transcripts under load."""

from dataclasses import replace

import pytest

from speechfleet.gateway.live import concurrency
from speechfleet.gateway.live.endpointing import LiveUtterance

AT_PAUSE = LiveUtterance(0, b"", 0, 1, 1, is_final=False, ends_in_pause=True)
MID_SPEECH = replace(AT_PAUSE, ends_in_pause=False)


@pytest.fixture
def shedder():
    return concurrency.LoadShedder()


@pytest.fixture
def has_room_beside_a_job(shedder, monkeypatch):
    now = [0]
    monkeypatch.setattr(concurrency.time, "monotonic", lambda: now[0])

    def run_job(seconds, partial):
        with shedder.track_job():
            now[0] += seconds
            return shedder.has_room_for(partial)

    return run_job


def test_room_for_partial_transcripts_goes_when_jobs_are_slow_and_comes_back(has_room_beside_a_job):
    assert [has_room_beside_a_job(1, MID_SPEECH) for _ in range(2)] == [True, False]
    assert [has_room_beside_a_job(0.1, MID_SPEECH) for _ in range(8)][-1]


def test_partial_in_mid_speech_gives_way_before_one_at_a_pause(has_room_beside_a_job):
    has_room_beside_a_job(0.4, MID_SPEECH)
    assert [has_room_beside_a_job(0.4, each) for each in (MID_SPEECH, AT_PAUSE)] == [False, True]


def test_idle_unit_has_room_however_slow_its_jobs_are(shedder, has_room_beside_a_job):
    for _ in range(5):
        has_room_beside_a_job(10, MID_SPEECH)
    assert shedder.has_room_for(MID_SPEECH)
