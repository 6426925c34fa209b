"""The limit that sheds partial transcripts under load."""

from speechfleet.gateway.live import concurrency


def test_room_for_partial_transcripts_goes_when_jobs_are_slow_and_comes_back(monkeypatch):
    limit = concurrency.ConcurrencyLimit()
    now = [0]
    monkeypatch.setattr(concurrency.time, "monotonic", lambda: now[0])

    def has_room_beside_a_job(seconds):
        with limit.track_job():
            now[0] += seconds
            return limit.has_room

    assert [has_room_beside_a_job(1), has_room_beside_a_job(1), limit.has_room] == [True, False, True]
    assert [has_room_beside_a_job(0.1) for _ in range(8)][-1]
