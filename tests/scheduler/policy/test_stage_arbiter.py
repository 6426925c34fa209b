import pytest

from speechfleet.contract.settings import ArbiterSettings
from speechfleet.scheduler.policy.stage_arbiter import next_stage


@pytest.mark.parametrize(
    ("ages", "choice"),
    [
        ({"report": 0, "prepare": 0.009, "finalize": 0.009}, ("report", "report goes first")),
        ({"report": 9, "prepare": 0.010, "finalize": 0.009}, ("prepare", "prepare has aged")),
        ({"report": 0, "prepare": 0.011, "finalize": 0.012}, ("finalize", "finalize has aged")),
        ({"prepare": 0.001, "finalize": 0.002}, ("finalize", "nothing to report")),
        ({}, None),
    ],
)
def test_reports_go_first_until_another_stage_has_aged(ages, choice):
    assert next_stage(ages, ArbiterSettings()) == choice


def test_zero_turns_a_limit_off():
    off = ArbiterSettings(prepare_aging_ms=0, finalize_aging_ms=0)
    assert next_stage({"report": 0, "prepare": 99, "finalize": 99}, off)[0] == "report"
