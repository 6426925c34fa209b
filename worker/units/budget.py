"""How much audio a batch may hold on a card."""

from speechfleet.worker.residency.probes import CudaProbe

#: Of the card's free memory. The rest is for other units, and for what the estimate leaves out.
_SHARE = 0.25
_LEAST_SECONDS = 120


def seconds_that_fit(device: str, bytes_a_second: int, most: int) -> int:
    """Ask once the model is loaded. If it proves too much, the stage runner halves it."""
    free = CudaProbe(int(device.partition(":")[2] or 0)).memory().free
    return max(_LEAST_SECONDS, min(most, int(_SHARE * free / bytes_a_second)))
