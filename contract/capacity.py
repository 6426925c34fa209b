"""Refusing settings under which pinned and `min_warm` units leave no room for a worker's other units."""

from collections.abc import Mapping, Sequence

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.settings import Settings
from speechfleet.contract.sizes import format_size


def check_capacity(settings: Settings, served: Sequence[str], sizes: Mapping[str, int]) -> None:
    """Raise SettingsError if pinned and `min_warm` units leave no room for the other `served` units.

    `sizes` has the bytes of each unit that has been loaded before. Any other unit counts as zero bytes.
    """
    residency = settings.residency
    staying = [name for name in served if settings.units[name].pin or settings.units[name].min_warm]
    others = [name for name in served if name not in staying]
    staying_bytes = sum(sizes.get(name, 0) for name in staying)
    slots = residency.max_units if residency.coload else 1
    if slots and len(staying) + bool(others) > slots:
        limit = f"max_units = {slots}" if residency.coload else "coload = false"
        crowded = others or staying[slots:]
    elif residency.max_bytes and staying_bytes:
        limit = f"max_bytes = {format_size(residency.max_bytes)}, of which they take {format_size(staying_bytes)},"
        free_bytes = residency.max_bytes - staying_bytes
        if free_bytes < 0:
            crowded = others or staying
        else:
            crowded = [name for name in others if free_bytes < sizes.get(name, 0) <= residency.max_bytes]
    else:
        return
    if crowded:
        raise SettingsError(
            "invalid_settings",
            f"pin and min_warm keep {', '.join(staying)} loaded, so {limit} leaves no room for {', '.join(crowded)}. "
            "Raise the limit, keep fewer units, or give this worker fewer with --units.",
        )
