import pytest

from speechfleet.scheduler.policy import pacing
from speechfleet.store.fleet.presence import PRESENCE_SECONDS


@pytest.mark.parametrize(("workers", "on_duty"), [(0, 0), (1, 1), (10, 10), (50, 10), (1000, 10)])
def test_fleet_keeps_up_to_ten_workers_on_duty(workers, on_duty):
    assert workers * pacing.duty_share(workers) == pytest.approx(on_duty)


def test_small_fleet_reacts_fast_and_a_huge_one_still_reports_while_its_workers_are_present():
    assert (pacing.idle_poll_seconds(10), pacing.busy_poll_seconds(10), pacing.report_seconds(10)) == (
        0.2,
        0.03,
        1,
    )
    assert pacing.report_seconds(10**6) < PRESENCE_SECONDS
