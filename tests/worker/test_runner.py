from speechfleet.contract import CallResult, JobCancelled
from speechfleet.contract.requests import CallRequest
from speechfleet.worker.runner import Work, run
from speechfleet.worker.units.base import Output, Unit


class Shouter(Unit):
    """Each letter is a piece. `!` breaks preparing, and `?` breaks its batch."""

    batch_size = 4

    def __init__(self):
        self.batches, self.prepared, self.closed = [], "", 0

    def prepare(self, request, source):
        try:
            for letter in request.payload:
                if letter == "!":
                    raise KeyError(letter)
                self.prepared += letter
                yield letter
        finally:
            self.closed += 1

    def decode(self, pieces):
        self.batches.append("".join(pieces))
        if "?" in pieces:
            raise ValueError("bad piece")
        return [Output(piece.upper(), 0) for piece in pieces]

    def finalize(self, request, values):
        return CallResult(value="".join(values))


def outcomes(unit, *payloads, report=lambda *_: True):
    ended = run(unit, [Work(CallRequest(payload=payload), None, report) for payload in payloads])
    return {work.request.payload: getattr(outcome, "value", type(outcome)) for work, outcome in ended}


def test_jobs_share_batches_and_keep_their_own_outputs():
    unit = Shouter()
    assert outcomes(unit, "ab", "", "cdefg", "h") == {"ab": "AB", "": "", "cdefg": "CDEFG", "h": "H"}
    assert unit.batches == ["abcd", "efgh"]


def test_one_jobs_error_spares_its_neighbours():
    assert outcomes(Shouter(), "a", "b?", "c", "d!") == {"a": "A", "b?": ValueError, "c": "C", "d!": KeyError}


def test_job_that_is_no_longer_wanted_stops_after_its_batch():
    unit, reports = Shouter(), []

    def report(first, outputs):
        reports.append((first, len(outputs)))
        return first == 0

    assert outcomes(unit, "abcdefghijklmnop", report=report) == {"abcdefghijklmnop": JobCancelled}
    assert (reports, unit.prepared, unit.closed) == ([(0, 4), (4, 4)], "abcdefgh", 1)
