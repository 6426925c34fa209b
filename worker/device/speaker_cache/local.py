"""One worker's level of the speaker cache: an LRU that is bounded by bytes."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from speechfleet.contract.status import SpeakerCacheStatus
from speechfleet.contract.voices import fold_voice


class SpeakerKey(NamedTuple):
    model: str
    voice: str
    #: Which upload of the voice this is. A built-in voice has generation zero.
    generation: int = 0
    upload: str = ""

    def folded(self) -> "SpeakerKey":
        return self._replace(voice=fold_voice(self.voice))


class LocalSpeakerCache:
    """A thread-safe LRU. It stores copies in the host's memory, so it never keeps GPU memory allocated."""

    def __init__(self, max_bytes: int) -> None:
        """A `max_bytes` of zero means no limit."""
        self._max_bytes = max_bytes
        self._entries: OrderedDict[SpeakerKey, tuple[Any, int]] = OrderedDict()
        self._bytes = self._hits = self._misses = 0
        self._lock = threading.Lock()

    def __contains__(self, key: SpeakerKey) -> bool:
        """A test of membership is not counted as a hit or a miss."""
        with self._lock:
            return key.folded() in self._entries

    def get(self, key: SpeakerKey) -> Any:
        """The cached value, or None on a miss."""
        key = key.folded()
        with self._lock:
            if key not in self._entries:
                self._misses += 1
                return None
            self._hits += 1
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: SpeakerKey, value: Any) -> bool:
        """Returns False if the value is larger than the whole budget, and so isn't kept."""
        key = key.folded()
        size = size_of(value)
        fits = not self._max_bytes or size <= self._max_bytes
        value = on_host(value) if fits else None
        with self._lock:
            self._drop(key)
            if fits:
                self._entries[key] = value, size
                self._bytes += size
                while 0 < self._max_bytes < self._bytes:
                    self._drop(next(iter(self._entries)))
        return fits

    def clear(self, voice: str | None = None) -> int:
        """Drop one voice's entries, or else drop all and reset the counters. Returns how many were dropped."""
        name = None if voice is None else fold_voice(voice)
        with self._lock:
            gone = [key for key in self._entries if name in (None, key.voice)]
            for key in gone:
                self._drop(key)
            if voice is None:
                self._hits = self._misses = 0
        return len(gone)

    def status(self) -> SpeakerCacheStatus:
        with self._lock:
            return SpeakerCacheStatus(
                entries=len(self._entries),
                bytes=self._bytes,
                budget=self._max_bytes,
                hits=self._hits,
                misses=self._misses,
            )

    def _drop(self, key: SpeakerKey) -> None:
        self._bytes -= self._entries.pop(key, (None, 0))[1]


# `size_of` and `on_host` use duck typing, since a worker may have neither torch nor NumPy.
def size_of(value: Any) -> int:
    """The total bytes of the tensors, arrays and byte strings in `value`, however deeply they are nested."""
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, bytes | bytearray) else getattr(value, "nbytes", 0)


def on_host(value: Any) -> Any:
    """A deep copy in the host's memory. A view or an autograd graph would keep more memory alive than is counted."""
    if isinstance(value, Mapping):
        return {name: on_host(each) for name, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return getattr(value, "_make", type(value))(map(on_host, value))
    if hasattr(value, "detach"):
        return value.detach().to("cpu", copy=True)
    return value.copy() if hasattr(value, "nbytes") and hasattr(value, "copy") else value
