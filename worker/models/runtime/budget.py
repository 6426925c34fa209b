"""How much audio a batch may hold on a GPU, and which windows are run together."""

from collections.abc import Iterator, Sequence

from speechfleet.worker.residency.probes import CudaProbe

#: Of the GPU's free memory. The rest is for other units, and for what the estimate leaves out.
_SHARE = 0.25
_MIN_SECONDS = 120


def free_bytes(device: str) -> int:
    return CudaProbe(int(device.partition(":")[2] or 0)).memory().free


def seconds_that_fit(device: str, bytes_a_second: int, most: int) -> int:
    """The audio that fits in a batch. Call it after the load. The batcher halves a batch that is too large."""
    return max(_MIN_SECONDS, min(most, int(_SHARE * free_bytes(device) / bytes_a_second)))


def like_lengths(lengths: Sequence[int], most: int, padding: float) -> Iterator[list[int]]:
    """Groups of indices, the longest first. With its padding, which is up to that share, a group is within `most`."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if group:
            padded = lengths[group[0]] * (len(group) + 1)
            if padded > most or padded * (1 - padding) > sum(lengths[each] for each in (*group, index)):
                yield group
                group = []
        group.append(index)
    if group:
        yield group
