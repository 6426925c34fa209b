import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig import until
from rig.units import FakeSource, run
from speechfleet.contract import CallResult, JobCancelled
from speechfleet.contract.requests import CallRequest
from speechfleet.contract.settings import ArbiterSettings
from speechfleet.worker import runner
from speechfleet.worker.runner import pipelined
from speechfleet.worker.runner.batches import fill_batch
from speechfleet.worker.runner.jobs import Job, Piece
from speechfleet.worker.runner.work import Work
from speechfleet.worker.units.base import Output, Unit


class Shouter(Unit):
    """Each character is a piece. A digit weighs that much, and `_` nothing.

    `!` breaks preparing, `?` its batch, and `#` the device.
    """

    #: Long enough for the other thread to fall asleep.
    pause = 0

    def __init__(self, batch_size=4, fits=99):
        self.batch_size, self.fits = batch_size, fits
        self.batches, self.prepared, self.opened, self.threads, self.most_ahead = [], "", [], set(), 0

    def prepare(self, request, part, done):
        self.opened.append(request)
        try:
            for letter in request.payload[len(done) :]:
                if letter == "!":
                    raise KeyError(letter)
                self.prepared += letter
                time.sleep(self.pause)
                yield letter
        finally:
            self.opened.pop()

    def weight(self, piece):
        return int(piece) if piece.isdigit() else int(piece != "_")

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
    """And the device always hears, before its next batch, whether to go on."""
    monkeypatch.setattr(pipelined, "_FILL_SECONDS", 60)
    monkeypatch.setattr(pipelined, "_ANSWER_SHARE", 1e7)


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
    class Cancelling(FakeSource):
        def report(self, work, outputs, last):
            return {work: JobCancelled("cancelled", "")} if work.values else {}

    unit = Shouter()
    assert outcomes(unit, "abcdefghijklmnopqrstuvwxyz", table=Cancelling()) == [JobCancelled]
    assert (unit.batches, len(unit.opened)) == (["abcd", "efgh"], 0)


def test_other_parts_of_a_job_that_is_no_longer_wanted_get_no_batch():
    class Cancelling(FakeSource):
        def report(self, work, outputs, last):
            return dict.fromkeys(parts, JobCancelled("cancelled", ""))

    unit, parts = Shouter(), [job("abcd"), job("efgh")]
    unit.pause = 0.02
    table = Cancelling()
    runner.run(unit, parts, table, ArbiterSettings(), 1)
    assert (unit.batches, [type(table.outcomes[part]) for part in parts]) == (["abcd"], [JobCancelled] * 2)


def test_preparing_and_finalizing_go_on_during_a_batch(monkeypatch):
    prepared, finalized = threading.Event(), threading.Event()

    class Overlapped(Shouter):
        def prepare(self, request, part, done):
            yield from request.payload
            if request.payload == "b":
                prepared.set()

        def decode(self, pieces):
            assert prepared.wait(30)
            until(lambda: any(each.decoding == 1 for each in table.shown))
            assert pieces == ["a"] or finalized.wait(30)
            return super().decode(pieces)

        def finalize(self, request, part, values):
            finalized.set()
            return super().finalize(request, part, values)

    monkeypatch.setattr(pipelined, "_ANSWER_SHARE", 0)
    table = FakeSource()
    assert outcomes(Overlapped(1), "a", "b", table=table, finalize_aging_ms=0) == ["A", "B"]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("takes_ahead", [True, False])
def test_no_thread_sleeps_through_work_that_the_other_has_made_possible(takes_ahead):
    class Shy(FakeSource):
        def take(self, ahead):
            time.sleep(0.002)
            return None if ahead and not takes_ahead else super().take(ahead)

    unit = Shouter()
    unit.pause = 0.002
    assert outcomes(unit, *"abcdefghi", table=Shy()) == list("ABCDEFGHI")
    assert unit.batches == ["abcd", "efgh", "i"]


def test_prepared_pieces_do_not_wait_for_a_rider_that_is_stuck(monkeypatch):
    monkeypatch.setattr(pipelined, "_FILL_SECONDS", 0.01)
    ended = threading.Event()

    class Slow(FakeSource):
        def take(self, ahead):
            assert ended.wait(30)

        def end(self, *args):
            super().end(*args)
            ended.set()

    assert outcomes(Shouter(), "a", table=Slow()) == ["A"]


def test_batch_is_halved_after_out_of_memory_and_tried_larger_later():
    unit, table = Shouter(8, fits=3), FakeSource()
    assert outcomes(unit, "a" * 50, "b" * 50, table=table) == ["A" * 50, "B" * 50]
    assert [len(batch) for batch in unit.batches] == [8, 4, *[2] * 16, 4, *[2] * 32, 4, 2, 2]
    unit.fits = 8
    outcomes(unit, "c" * 500, table=table)
    assert table.batch_size.ceiling is None


def test_piece_that_never_fits_is_raised_and_marks_only_its_job():
    works, table = [job("a"), job("#"), job("b")], FakeSource()
    with pytest.raises(MemoryError):
        run(Shouter(), *works, table=table)
    assert [work.suspect for work in works] == [False, True, False]
    assert works[0].values == ["A"]


class Yielding(FakeSource):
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
    assert (unit.batches, len(unit.opened)) == (["abcd", "efgh", "ij"], 0)


def test_closing_worker_finishes_what_it_began_and_puts_back_the_rest():
    class Closing(FakeSource):
        def is_closing(self):
            return True

        def put_back_many(self, works):
            returned.extend(works)

    returned, begun, fresh, table = [], job("abcdef"), job("x"), Closing()
    runner.run(unit := Shouter(), [begun, fresh], table, ArbiterSettings(), 1)
    assert (table.outcomes[begun].value, returned, unit.batches) == ("ABCDEF", [fresh], ["abcd", "ef"])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    payloads=st.lists(st.text("aaabb23___!?", max_size=12), min_size=1, max_size=8),
    size=st.integers(1, 5),
    fits=st.integers(3, 6),
    overlaps=st.booleans(),
    burst=st.integers(0, 3),
    aging=st.sampled_from([0, 0.001, 10]),
    threads=st.integers(1, 4),
    pads=st.booleans(),
    patience=st.sampled_from([0, 1e7]),
)
def test_every_job_ends_once_with_its_own_outcome(
    payloads, size, fits, overlaps, burst, aging, threads, pads, patience
):
    unit, table = Shouter(size, fits), FakeSource()
    unit.overlaps, unit.pads, pipelined._ANSWER_SHARE = overlaps, pads, patience
    options = {
        "decode_burst": burst,
        "prepare_aging_ms": aging,
        "finalize_aging_ms": aging,
        "threads": threads,
    }
    for payload, outcome in zip(payloads, outcomes(unit, *payloads, table=table, **options), strict=True):
        errors = [error for mark, error in (("!", KeyError), ("?", ValueError)) if mark in payload]
        assert outcome in (errors or [payload.upper()])
    assert all(
        sum(map(unit.weight, batch)) <= size or len(batch.replace("_", "")) == 1 for batch in unit.batches
    )
    assert not unit.opened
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


def test_jobs_are_opened_and_prepared_on_as_many_threads_as_it_has():
    opening, preparing = threading.Barrier(3, timeout=30), threading.Barrier(3, timeout=30)

    class Together(Shouter):
        def prepare(self, request, part, done):
            if request.payload != "a":
                preparing.wait()
            yield from request.payload

    class SlowInputs(FakeSource):
        def take(self, ahead):
            open_rider = super().take(ahead)
            return open_rider and (lambda: (opening.wait(), open_rider())[1])

    assert outcomes(Together(16), *"abcd", table=SlowInputs(), threads=3) == list("ABCD")


def test_device_thread_does_nothing_but_decode():
    beside = set()

    def noting(method):
        return lambda *args, **options: beside.add(threading.current_thread()) or method(*args, **options)

    class Encoding(Shouter):
        def prepare(self, request, part, done):
            for piece in request.payload:
                yield noting(str)(piece)

        def decode(self, pieces):
            return [noting(lambda each=each: each) for each in super().decode(pieces)]

    unit, table = Encoding(), FakeSource()
    unit.finalize = noting(unit.finalize)
    for name in ("take", "report", "wants_device", "is_closing", "gather", "show", "end"):
        setattr(table, name, noting(getattr(table, name)))
    assert outcomes(unit, "abcdefghij", "kl", "m", table=table) == ["ABCDEFGHIJ", "KL", "M"]
    assert (unit.threads, unit.threads & beside) == ({threading.current_thread()}, set())


def test_device_goes_on_while_a_report_is_stuck_but_only_for_its_burst(monkeypatch):
    monkeypatch.setattr(pipelined, "_ANSWER_SHARE", 0)
    unit, seen = Shouter(1), []

    class Stuck(FakeSource):
        def report(self, work, outputs, last):
            if not seen:
                until(lambda: len(unit.prepared) == 5)
                seen.append(len(unit.batches) <= 3 and until(lambda: len(unit.batches) == 3))
            return {}

    assert (outcomes(unit, "abcdefgh", table=Stuck(), decode_burst=3), seen) == (["ABCDEFGH"], [True])


def test_error_in_finishing_an_output_fails_only_its_job():
    class Encoding(Shouter):
        def decode(self, pieces):
            return [{}.popitem if each.value == "X" else each for each in super().decode(pieces)]

    assert outcomes(Encoding(), "a", "bx", "c") == ["A", KeyError, "C"]


def waiting(*payloads):
    """Jobs with all their pieces ready."""
    weigh = Shouter().weight
    return [
        Job(
            job(payload),
            0,
            None,
            0,
            0,
            [Piece(*each, weigh(each[1]), False, 0) for each in enumerate(payload)],
        )
        for payload in payloads
    ]


@pytest.mark.parametrize(
    ("payloads", "budget", "pads", "batch", "weight"),
    [
        (["2_", "9_", "3_"], 12, False, "2_9_", 11),
        (["2_", "9_", "3_"], 12, True, "2_3_", 6),
        (["928_", "1"], 18, True, "98", 18),
        (["9_", "1"], 4, True, "9_", 9),
        (["_", "a"], 1, True, "_a", 1),
    ],
)
def test_batch_fills_its_budget_in_order_or_with_like_lengths(payloads, budget, pads, batch, weight):
    filled = fill_batch(waiting(*payloads), budget, pads=pads)
    assert ("".join(piece.content for piece in filled.pieces), filled.weight) == (batch, weight)


def test_pieces_that_are_decoded_out_of_order_are_reported_in_order():
    class Listening(FakeSource):
        def report(self, work, outputs, last):
            heard.extend(output.value for output in outputs)
            return {}

    unit, heard = Shouter(10), []
    unit.pads, table = True, Listening()
    runner.run(unit, [job("5151")], table, ArbiterSettings(), 1)
    assert (unit.batches, heard) == (["55", "11"], list("5151"))


def test_urgent_job_in_hand_goes_before_older_ones():
    unit, older, urgent = Shouter(2), job("abcdef"), job("x")
    urgent.is_urgent = True
    runner.run(unit, [older, urgent], FakeSource(), ArbiterSettings(), 1)
    assert unit.batches[0] == "xa"


def test_parts_that_need_no_model_do_not_pile_up_in_hand():
    class Counting(FakeSource):
        def take(self, ahead):
            in_hand.append(50 - len(self.riders) - len(self.outcomes))
            return super().take(ahead)

    in_hand, minute = [], SimpleNamespace(seconds=60)
    assert (
        len(run(Shouter(), *(Work(CallRequest(payload="_"), minute) for _ in range(50)), table=Counting()))
        == 50
    )
    assert max(in_hand) <= 3
