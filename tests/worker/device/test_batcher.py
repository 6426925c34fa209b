"""The batcher by itself: no threads, and no Redis."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rig.shouter import Shouter, weigh
from rig.units import Work, run
from speechfleet.contract.requests import CallRequest
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.device.batches import fill_batch
from speechfleet.worker.device.tracking import QueuedPiece, RunnerHandle, TrackedPart
from speechfleet.worker.jobs.messages import PartInfo


def outcomes(model, *payloads, batcher=None):
    works = [Work(CallRequest(payload=payload)) for payload in payloads]
    ended = run(model, *works, batcher=batcher)
    return [getattr(ended[work], "value", type(ended[work])) for work in works]


def part(letters, rank=1, since=0, **fields):
    """A tracked part with one queued piece for each letter."""
    tracked = TrackedPart(
        PartInfo(letters, "", rank, 1, 0, False), "", RunnerHandle(lambda *_: None), False, **fields
    )
    tracked.queued = [
        QueuedPiece(tracked, number, letter, weigh(letter), letter == "/", False, since)
        for number, letter in enumerate(letters)
    ]
    return tracked


def holding(model, *parts, burst=0):
    batcher = Batcher(model, BatchSize(pace=0), burst)
    for each in parts:
        batcher.update(each)
    return batcher


def run_batch(batcher):
    if batch := batcher.next_batch():
        batcher.answer(batch, batcher.model.run([piece.input for piece in batch.pieces]), 0)
    return batch and "".join(piece.input for piece in batch.pieces)


def test_jobs_share_batches_and_keep_their_own_outputs():
    model = Shouter()
    assert outcomes(model, "ab_", "", "cdefg_", "h_") == ["AB_", "", "CDEFG_", "H_"]
    assert model.batches == ["abcd", "efgh"]


def test_awaited_piece_goes_without_its_jobs_next_pieces():
    model = Shouter()
    assert outcomes(model, "/bcdef") == ["/BCDEF"]
    assert model.batches == ["/", "bcde", "f"]


def test_job_that_breaks_a_batch_is_found_by_running_each_alone():
    model = Shouter()
    assert outcomes(model, "a", "b?", "c") == ["A", ValueError, "C"]
    assert model.batches == ["ab?c", "a", "b?", "c"]


def test_batch_is_halved_after_out_of_memory_and_tried_larger_later():
    batcher = holding(model := Shouter(8, fits=3))
    assert outcomes(model, "a" * 50, "b" * 50, batcher=batcher) == ["A" * 50, "B" * 50]
    assert [len(batch) for batch in model.batches] == [8, 4, *[2] * 16, 4, *[2] * 32, 4, 2, 2]
    model.fits = 8
    outcomes(model, "c" * 500, batcher=batcher)
    assert batcher.size.ceiling is None


def test_piece_that_never_fits_is_raised_and_marks_only_its_job():
    batcher = holding(model := Shouter())
    with pytest.raises(MemoryError):
        outcomes(model, "a", "#", "b", batcher=batcher)
    parts = sorted(batcher.parts, key=lambda each: each.batch_order)
    assert [(len(each.queued), each.is_suspect) for each in parts] == [(0, False), (1, True), (1, False)]


@pytest.mark.parametrize(
    ("payloads", "budget", "pads", "batch", "weight"),
    [
        (["2", "9", "3"], 12, False, "29", 11),
        (["2", "9", "3"], 12, True, "23", 6),
        (["928", "1"], 18, True, "98", 18),
        (["9", "1"], 4, True, "9", 9),
    ],
)
def test_batch_fills_its_budget_in_order_or_with_like_lengths(payloads, budget, pads, batch, weight):
    filled = fill_batch(list(map(part, payloads)), budget, pads=pads)
    assert ("".join(piece.input for piece in filled.pieces), filled.weight) == (batch, weight)


def test_pieces_that_are_run_out_of_order_are_completed_in_order():
    model = Shouter(10, pads=True)
    assert (outcomes(model, "5151"), model.batches) == (["5151"], ["55", "11"])


def test_urgent_job_goes_before_older_ones():
    assert run_batch(holding(Shouter(2), part("abcdef"), part("y", rank=0))) == "ya"


def test_part_that_is_behind_with_its_reports_sits_out_and_others_go_on():
    batcher = holding(Shouter(1), slow := part("abcd"), part("y"), burst=2)
    assert [run_batch(batcher) for _ in range(4)] == ["a", "b", "y", None]
    slow.awaited_number, slow.unreported_batches = 2, 0
    assert run_batch(batcher) == "c"


def test_piece_that_a_part_waits_for_runs_however_many_of_its_later_ones_have():
    batcher = holding(Shouter(1), waiting := part("ab", unreported_batches=5), burst=1)
    assert (run_batch(batcher), run_batch(batcher), len(waiting.queued)) == ("a", None, 1)


@pytest.mark.parametrize(
    ("letters", "is_prepared", "expects_more", "waits"),
    [
        ("a", True, False, False),
        ("a", True, True, True),
        ("a", False, False, True),
        ("abcd", False, True, False),
        ("/", False, True, False),
    ],
)
def test_batch_waits_only_while_it_could_grow_and_nobody_listens(letters, is_prepared, expects_more, waits):
    batcher = Batcher(Shouter(), BatchSize(), 0, 0.5)
    batcher.update(part(letters, since=100, is_prepared=is_prepared))
    assert max(100, batcher.due_at(expects_more=expects_more)) == (100.5 if waits else 100)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    payloads=st.lists(st.text("aaabb23__/?", max_size=12), min_size=1, max_size=8),
    size=st.integers(1, 5),
    fits=st.integers(3, 6),
    pads=st.booleans(),
)
def test_every_job_gets_its_own_outcome_within_the_budget(payloads, size, fits, pads):
    batcher = holding(model := Shouter(size, fits, pads))
    expected = [ValueError if "?" in payload else payload.upper() for payload in payloads]
    assert outcomes(model, *payloads, batcher=batcher) == expected
    assert all(sum(map(weigh, batch)) <= size or len(batch) == 1 for batch in model.batches)
    assert batcher.queued_weight == 0
