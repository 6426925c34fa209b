from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import until
from speechfleet.contract.settings import ArbiterSettings
from speechfleet.worker.jobs.stage_gate import StageGate


@pytest.mark.parametrize(
    ("aging", "first", "reason"),
    [(0, "report", "report goes first"), (0.001, "finalize", "finalize has aged")],
)
def test_free_slot_goes_to_a_report_unless_another_stage_has_aged(aging, first, reason):
    gate = StageGate(2, ArbiterSettings(finalize_aging_ms=aging))
    for stage in ("prepare", "prepare", "report"):
        gate.enter(stage)
    with ThreadPoolExecutor() as threads:
        waiting = {stage: threads.submit(gate.enter, stage) for stage in ("finalize", "report")}
        until(lambda: len(gate._since) == 2)
        gate.leave("prepare")
        waiting.pop(first).result(30)
        assert (gate.reason, *(each.done() for each in waiting.values())) == (reason, False)
        gate.leave("prepare")


def test_preparing_never_takes_the_last_slot():
    gate = StageGate(1, ArbiterSettings())
    gate.enter("prepare")
    with ThreadPoolExecutor() as threads:
        second = threads.submit(gate.enter, "prepare")
        until(lambda: gate._since)
        gate.enter("report")
        gate.leave("report")
        assert not second.done()
        gate.leave("prepare")
