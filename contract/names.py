"""Comparing the names that people type."""

import difflib
import ipaddress
from collections.abc import Iterable

UNIT_NAME = r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*"


def fold(unit: str) -> str:
    """A unit's canonical name. Case and `_` are folded, since an environment variable's name can't hold `-`."""
    return unit.lower().replace("_", "-")


def spellings(unit: str) -> list[str]:
    """The ways in which a bare producer may write a unit in a queue's name."""
    return list(dict.fromkeys([unit, fold(unit), fold(unit).replace("-", "_")]))


def find_unit(name: str, units: Iterable[str]) -> str | None:
    """The unit among `units` that `name` means, whatever its case and its use of `-` or `_`."""
    return next((unit for unit in units if fold(unit) == fold(name)), None)


def nearest(name: str, names: Iterable[str], cutoff: float = 0.0) -> str | None:
    by_lower = {each.lower(): each for each in names}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggest(name: str, names: Iterable[str], cutoff: float = 0.0) -> str:
    """The end of an error message that offers the nearest right name, if there is one."""
    match = nearest(name, names, cutoff)
    return f"; did you mean {match!r}?" if match else ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
