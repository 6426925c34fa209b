import threading
import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.units import Table, run
from speechfleet.contract import CallResult, JobCancelled
from speechfleet.contract.requests import CallRequest
from speechfleet.contract.settings import ArbiterSettings
from speechfleet.worker import runner
from speechfleet.worker.units.base import Output, Unit
from speechfleet.worker.work import Work


class Shouter(Unit):
    """Each letter is a piece, and `_` needs no model. `!` breaks preparing, `?` its batch, and `#` the device."""

    #: Long enough for the other thread to fall asleep.
    pause = 0

    def __init__(self, batch_size=4, fits=99):
        self.batch_size, self.fits = batch_size, fits
        self.batches, self.prepared, self.open, self.threads, self.most_ahead = [], "", 0, set(), 0

    def prepare(self, request, part, done):
        self.open += 1
        try:
            for letter in request.payload[len(done) :]:
                if letter == "!":
                    raise KeyError(letter)
                self.prepared += letter
                time.sleep(self.pause)
                yield letter
        finally:
            self.open -= 1

    def weight(self, piece):
        return int(piece != "_")

    def decode(self, pieces):
        self.batches.append("".join(pieces))
        time.sleep(self.pause)
        self.threads.add(threading.current_thread())
        if "#" in pieces or sum(map(self.weight, pieces)) > self.fits:
            raise MemoryError
        if "?" in pieces:
            raise ValueError("bad piece")
        return [Output(piece.upper(), 0) for piece in pieces]

    def finalize(self, request, part, values):
        return CallResult(value="".join(values))


@pytest.fixture(autouse=True)
def _batches_always_fill(monkeypatch):
    monkeypatch.setattr(runner, "_FILL_SECONDS", 60)


def job(payload):
    return Work(CallRequest(payload=payload), None)


def outcomes(unit, *payloads, **options):
    works = list(map(job, payloads))
    ended = run(unit, *works, **options)
    return [getattr(ended[work], "value", type(ended[work])) for work in works if work in ended]


def test_awaited_piece_goes_without_its_jobs_next_pieces():
    unit = Shouter()
    unit.is_awaited = lambda piece: piece == "a"
    assert outcomes(unit, "abcdef") == ["ABCDEF"]
    assert unit.batches == ["a", "bcde", "f"]


def test_jobs_share_batches_and_keep_their_own_outputs():
    unit = Shouter()
    assert outcomes(unit, "ab_", "", "cdefg_", "h_") == ["AB_", "", "CDEFG_", "H_"]
    assert unit.batches == ["ab_cd", "efg_h_"]


def test_one_jobs_error_spares_its_neighbours():
    assert outcomes(Shouter(), "a", "b?", "c", "d!") == ["A", ValueError, "C", KeyError]


def test_job_that_is_no_longer_wanted_stops_after_its_batch():
    class Cancelling(Table):
        def report(self, work, outputs, last):
            return {work: JobCancelled("cancelled", "")} if work.values else {}

    unit = Shouter()
    assert outcomes(unit, "abcdefghijklmnopqrstuvwxyz", table=Cancelling()) == [JobCancelled]
    assert (unit.batches, unit.open) == (["abcd", "efgh"], 0)


def test_other_parts_of_a_job_that_is_no_longer_wanted_get_no_batch():
    class Cancelling(Table):
        def report(self, work, outputs, last):
            return dict.fromkeys(parts, JobCancelled("cancelled", ""))

    unit, parts = Shouter(), [job("abcd"), job("efgh")]
    unit.pause = 0.02
    table = Cancelling()
    runner.run(unit, parts, table, ArbiterSettings())
    assert (unit.batches, [type(table.outcomes[part]) for part in parts]) == (["abcd"], [JobCancelled] * 2)


def test_preparing_and_finalizing_go_on_during_a_batch():
    prepared, finalized = threading.Event(), threading.Event()

    class Overlapped(Shouter):
        def prepare(self, request, part, done):
            yield from request.payload
            if request.payload == "b":
                prepared.set()

        def decode(self, pieces):
            assert prepared.wait(30)
            assert pieces == ["a"] or finalized.wait(30)
            return super().decode(pieces)

        def finalize(self, request, part, values):
            finalized.set()
            return super().finalize(request, part, values)

    table = Table()
    assert outcomes(Overlapped(1), "a", "b", table=table, finalize_aging_ms=0) == ["A", "B"]
    assert any(each.decoding == 1 for each in table.shown)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("takes_ahead", [True, False])
def test_no_thread_sleeps_through_work_that_the_other_has_made_possible(takes_ahead):
    class Shy(Table):
        def take(self, ahead):
            time.sleep(0.002)
            return None if ahead and not takes_ahead else super().take(ahead)

    unit = Shouter()
    unit.pause = 0.002
    assert outcomes(unit, *"abcdefghi", table=Shy()) == list("ABCDEFGHI")
    assert unit.batches == ["abcd", "efgh", "i"]


def test_prepared_pieces_do_not_wait_for_a_rider_that_is_stuck(monkeypatch):
    monkeypatch.setattr(runner, "_FILL_SECONDS", 0.01)
    ended = threading.Event()

    class Slow(Table):
        def take(self, ahead):
            assert ended.wait(30)

        def end(self, *args):
            super().end(*args)
            ended.set()

    assert outcomes(Shouter(), "a", table=Slow()) == ["A"]


def test_batch_is_halved_after_out_of_memory_and_tried_larger_later():
    unit, table = Shouter(8, fits=3), Table()
    assert outcomes(unit, "a" * 50, "b" * 50, table=table) == ["A" * 50, "B" * 50]
    assert [len(batch) for batch in unit.batches] == [8, 4, *[2] * 16, 4, *[2] * 32, 4, 2, 2]
    unit.fits = 8
    outcomes(unit, "c" * 500, table=table)
    assert table.batch_size.ceiling is None


def test_piece_that_never_fits_is_raised_and_marks_only_its_job():
    works, table = [job("a"), job("#"), job("b")], Table()
    with pytest.raises(MemoryError):
        run(Shouter(), *works, table=table)
    assert [work.suspect for work in works] == [False, True, False]
    assert works[0].values == ["A"]


class Yielding(Table):
    def wants_device(self, unfinished):
        return True


def test_job_that_makes_way_goes_on_where_it_stopped():
    class SlowToDecode(Shouter):
        def decode(self, pieces):
            time.sleep(0.05)
            return super().decode(pieces)

    unit, work = SlowToDecode(), job("abcdefghij")
    assert [run(unit, work, table=Yielding()) for _ in range(2)] == [{}, {}]
    assert run(unit, work, table=Yielding())[work].value == "ABCDEFGHIJ"
    assert (unit.batches, unit.open) == (["abcd", "efgh", "ij"], 0)


def test_closing_worker_finishes_what_it_began_and_puts_back_the_rest():
    class Closing(Table):
        def is_closing(self):
            return True

        def put_back(self, works):
            returned.extend(works)

    returned, begun, fresh, table = [], job("abcdef"), job("x"), Closing()
    runner.run(unit := Shouter(), [begun, fresh], table, ArbiterSettings())
    assert (table.outcomes[begun].value, returned, unit.batches) == ("ABCDEF", [fresh], ["abcd", "ef"])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    payloads=st.lists(st.text("aaabbb___!?", max_size=12), min_size=1, max_size=8),
    size=st.integers(1, 5),
    fits=st.integers(1, 5),
    overlaps=st.booleans(),
    burst=st.integers(0, 3),
    aging=st.sampled_from([0, 0.001, 10]),
)
def test_every_job_ends_once_with_its_own_outcome(payloads, size, fits, overlaps, burst, aging):
    unit, table = Shouter(size, fits), Table()
    unit.overlaps = overlaps
    options = {"decode_burst": burst, "prepare_aging_ms": aging, "finalize_aging_ms": aging}
    for payload, outcome in zip(payloads, outcomes(unit, *payloads, table=table, **options), strict=True):
        errors = [error for mark, error in (("!", KeyError), ("?", ValueError)) if mark in payload]
        assert outcome in (errors or [payload.upper()])
    assert all(len(batch) - Counter(batch)["_"] <= size for batch in unit.batches)
    assert unit.open == 0
    assert unit.threads <= {threading.current_thread()}


def test_no_more_than_a_batch_is_prepared_ahead():
    class Counting(Shouter):
        def decode(self, pieces):
            outputs = super().decode(pieces)
            time.sleep(0.005)
            self.most_ahead = max(self.most_ahead, len(self.prepared) - len("".join(self.batches)))
            return outputs

    unit = Counting()
    outcomes(unit, "a" * 30, *"bcdefghijklmnop")
    assert unit.most_ahead <= unit.batch_size + 1
