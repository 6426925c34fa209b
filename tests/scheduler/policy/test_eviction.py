from speechfleet.contract.settings import ResidencySettings
from speechfleet.contract.status import ResidentUnit
from speechfleet.scheduler.policy.eviction import decide
from speechfleet.store.fleet.commands import Action
from speechfleet.store.fleet.presence import Identity, Report, Worker


def worker(name, idle=None, min_warm=0, paused_for=0, pinned=False, **report):
    resident = (
        []
        if idle is None
        else [ResidentUnit(unit="a_b", bytes=1, idle_for=idle, idle_seconds=10, pinned=pinned)]
    )
    identity = Identity(
        id=name,
        name=name,
        hostname=name,
        device="cpu",
        units=["a_b"],
        policy=ResidencySettings(),
        min_warm={"a_b": min_warm},
    )
    return Worker(identity, Report(pid=1, device="cpu", resident=resident, **report), paused_for)


def decided(*workers, held=()):
    return [(each.action, each.worker_id) for each in decide(workers, held)]


def test_only_unpinned_copies_past_their_idle_time_go():
    assert decided(worker("w1", 9), worker("w2", 10), worker("w3", 99, pinned=True)) == [
        (Action.EVICT_IF_IDLE, "w2")
    ]


def test_min_warm_and_holds_keep_the_most_recently_used_copies():
    assert decided(worker("w1", 20, 2), worker("w2", 40, 2), worker("w3", 30, 2)) == [
        (Action.EVICT_IF_IDLE, "w2")
    ]
    assert decided(worker("w1", 20), worker("w2", 40), held=["a-b"]) == [(Action.EVICT_IF_IDLE, "w2")]


def test_missing_copies_load_only_where_they_can():
    workers = [
        worker("paused", min_warm=2, paused_for=5),
        worker("broken", fault="gone"),
        worker("full", cannot_warm=["a_b"]),
        worker("loading", loading="a_b"),
        worker("free1"),
        worker("free2"),
    ]
    assert decided(*workers) == [(Action.LOAD_AHEAD, "free1")]
