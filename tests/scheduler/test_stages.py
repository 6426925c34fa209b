import pytest

from speechfleet.contract.settings import ArbiterSettings
from speechfleet.scheduler.batching import BatchSize
from speechfleet.scheduler.stages import Pending, next_step


@pytest.mark.parametrize(
    ("pending", "step"),
    [
        (Pending(True, 3, 0.009, 0.009), ("decode", "decode goes first")),
        (Pending(True, 4, 0.002, 0.001), ("prepare", "decode_burst is spent")),
        (Pending(True, 9, None, None), ("decode", "decode goes first")),
        (Pending(True, 0, 0.010, 0.009), ("prepare", "prepare has aged")),
        (Pending(True, 0, 0.011, 0.012), ("finalize", "finalize has aged")),
        (Pending(False, 0, None, 0), ("finalize", "nothing to decode")),
        (Pending(False, 0, None, None), None),
    ],
)
def test_decoding_goes_first_until_its_burst_is_spent_or_a_step_has_aged(pending, step):
    assert next_step(pending, ArbiterSettings()) == step


def test_zero_turns_a_limit_off():
    off = ArbiterSettings(decode_burst=0, prepare_aging_ms=0, finalize_aging_ms=0)
    assert next_step(Pending(True, 99, 99, 99), off)[0] == "decode"


@pytest.mark.parametrize(("seconds", "size"), [(0.4, 16), (6, 4), (400, 1)])
def test_batch_holds_seconds_of_work(seconds, size):
    assert BatchSize().size(16) == 4
    assert BatchSize().after_batch(4, seconds, 16).size(16) == size
