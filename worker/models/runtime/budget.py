"""How much audio a batch may hold on a GPU, and which windows are run together."""

from collections.abc import Iterator, Sequence

from speechfleet.worker.residency.probes import CudaProbe

#: The fraction of the GPU's free memory that a batch may use. The rest is for other units, and for error in the
#: estimate.
_MEMORY_FRACTION = 0.25
_MIN_SECONDS = 120


def free_bytes(device: str) -> int:
    return CudaProbe(int(device.partition(":")[2] or 0)).memory().free


def seconds_that_fit(device: str, bytes_per_second: int, max_seconds: int) -> int:
    """The seconds of audio that fit in a batch, given the GPU memory that is free after the model's load.

    An overestimate is safe, since the batcher halves a batch after out-of-memory.
    """
    return max(_MIN_SECONDS, min(max_seconds, int(_MEMORY_FRACTION * free_bytes(device) / bytes_per_second)))


def group_by_length(lengths: Sequence[int], max_total: int, max_padding: float) -> Iterator[list[int]]:
    """Group the indices of similar lengths, longest first.

    Padded to its longest member, a group totals at most `max_total`, of which at most the fraction `max_padding` is
    padding.
    """
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if group:
            padded = lengths[group[0]] * (len(group) + 1)
            unpadded = sum(lengths[each] for each in (*group, index))
            if padded > max_total or padded * (1 - max_padding) > unpadded:
                yield group
                group = []
        group.append(index)
    if group:
        yield group
