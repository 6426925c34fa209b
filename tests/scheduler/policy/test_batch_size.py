import pytest

from speechfleet.scheduler.policy.batch_size import BatchSize


@pytest.mark.parametrize(("seconds", "size"), [(0.4, 16), (6, 4), (400, 1)])
def test_batch_holds_seconds_of_work(seconds, size):
    assert BatchSize().size(16) == 4
    assert BatchSize().size(2400, piece_weight=20) == 80
    assert BatchSize().after_batch(4, seconds, 16, is_full=True).size(16) == size


def test_brief_batch_of_one_word_does_not_shrink_the_next():
    fast = BatchSize().after_batch(3840, 0.3, 3840, is_full=True)
    assert fast.after_batch(1, 0.02, 3840, is_full=False).size(3840) == 3840
    assert fast.after_batch(100, 3, 3840, is_full=False).size(3840) == 200
