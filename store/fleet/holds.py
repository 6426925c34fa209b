"""Holds: each keeps a unit loaded somewhere in the fleet for as long as its client renews it."""

from speechfleet.contract.names import fold
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

HOLD_SECONDS = 8


def renew_hold(redis: Redis, unit: str, token: str) -> None:
    run_script(redis, "set_due", [keys.HOLDS], f"{fold(unit)}/{token}", HOLD_SECONDS)


def end_hold(redis: Redis, unit: str, token: str) -> None:
    redis.zrem(keys.HOLDS, f"{fold(unit)}/{token}")


def held_units(redis: Redis) -> set[str]:
    """The folded names of the units that any client holds."""
    return {hold.partition("/")[0] for hold in run_script(redis, "read_holds", [keys.HOLDS])}
