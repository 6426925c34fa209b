"""Refusing settings under which pinned and `min_warm` units leave no room for a worker's other units."""

from collections.abc import Mapping, Sequence

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.settings import Settings
from speechfleet.contract.sizes import format_size


def check_capacity(settings: Settings, served: Sequence[str], sizes: Mapping[str, int]) -> None:
    """`sizes` has the units whose size is known from an earlier load."""
    residency = settings.residency
    staying = [name for name in served if settings.units[name].pin or settings.units[name].min_warm]
    others = [name for name in served if name not in staying]
    held = sum(sizes.get(name, 0) for name in staying)
    slots = residency.max_units if residency.coload else 1
    if slots and len(staying) + bool(others) > slots:
        limit = f"max_units = {slots}" if residency.coload else "coload = false"
        crowded = others or staying[slots:]
    elif residency.max_bytes and held:
        limit = f"max_bytes = {format_size(residency.max_bytes)}, of which they take {format_size(held)},"
        crowded = [
            name for name in others if residency.max_bytes - held < sizes.get(name, 0) <= residency.max_bytes
        ]
        crowded = (others or staying) if held > residency.max_bytes else crowded
    else:
        return
    if crowded:
        raise SettingsError(
            "invalid_settings",
            f"pin and min_warm keep {', '.join(staying)} loaded, so {limit} leaves no room for {', '.join(crowded)}. "
            "Raise the limit, keep fewer units, or give this worker fewer with --units.",
        )
