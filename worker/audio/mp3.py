"""Counting an MP3's frames by their headers, which is ten times as fast as to have FFmpeg hand each one over."""

from functools import cache

#: In kbit/s, for MPEG 1 and for the later versions.
_BIT_RATES = (
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
)
_SAMPLE_RATES = (44_100, 48_000, 32_000)


def count_frames(data: bytes, most: int) -> tuple[int, int]:
    """Count the leading frames that match the first and are followed by another. Returns the count and their bytes."""
    count = at = -1
    if len(data) > 2:
        version, following = data[1], 0
        sizes = _frame_sizes(version, data[2] >> 2 & 3)
        while count < most and following + 2 < len(data) and data[following] == 0xFF:
            if data[following + 1] != version or not (size := sizes[data[following + 2]]):
                break
            count, at, following = count + 1, following, following + size
    return max(0, count), max(0, at)


@cache
def _frame_sizes(second: int, rate_index: int) -> list[int]:
    """By a header's third byte. Zero for another sample rate, and for all that is not layer 3."""
    sizes, divisor = [0] * 256, {3: 1, 2: 2, 0: 4}.get(second >> 3 & 3)
    if second & 0xE6 == 0xE2 and divisor and rate_index < len(_SAMPLE_RATES):
        samples, rate = 1152 if divisor == 1 else 576, _SAMPLE_RATES[rate_index] // divisor
        for index, bit_rate in enumerate(_BIT_RATES[divisor > 1], 1):
            for flags in range(4):
                sizes[index << 4 | rate_index << 2 | flags] = samples * 125 * bit_rate // rate + (flags >> 1)
    return sizes
