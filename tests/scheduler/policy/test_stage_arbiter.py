import pytest

from speechfleet.contract.settings import ArbiterSettings
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.scheduler.policy.stage_arbiter import next_step


@pytest.mark.parametrize(
    ("ages", "step"),
    [
        ({"report": 0, "prepare": 0.009, "finalize": 0.009}, ("report", "report goes first")),
        ({"report": 9, "prepare": 0.010, "finalize": 0.009}, ("prepare", "prepare has aged")),
        ({"report": 0, "prepare": 0.011, "finalize": 0.012}, ("finalize", "finalize has aged")),
        ({"prepare": 0.001, "finalize": 0.002}, ("finalize", "nothing to report")),
        ({}, None),
    ],
)
def test_reports_go_first_until_another_step_has_aged(ages, step):
    assert next_step(ages, ArbiterSettings()) == step


def test_zero_turns_a_limit_off():
    off = ArbiterSettings(prepare_aging_ms=0, finalize_aging_ms=0)
    assert next_step({"report": 0, "prepare": 99, "finalize": 99}, off)[0] == "report"


@pytest.mark.parametrize(("seconds", "size"), [(0.4, 16), (6, 4), (400, 1)])
def test_batch_holds_seconds_of_work(seconds, size):
    assert BatchSize().size(16) == 4
    assert BatchSize().size(2400, piece_weight=20) == 80
    assert BatchSize().after_batch(4, seconds, 16, is_full=True).size(16) == size


def test_brief_batch_of_one_word_does_not_shrink_the_next():
    fast = BatchSize().after_batch(3840, 0.3, 3840, is_full=True)
    assert fast.after_batch(1, 0.02, 3840, is_full=False).size(3840) == 3840
    assert fast.after_batch(100, 3, 3840, is_full=False).size(3840) == 200
