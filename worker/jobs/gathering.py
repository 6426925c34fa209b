"""Doing one call's work for many items, without delaying a lone one."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Gatherer(Generic[T]):
    """An item is handled at once, unless some were less than `seconds` ago. It then waits that long for others."""

    def __init__(self, handle: Callable[[list[T]], None], seconds: float) -> None:
        """`handle` gets the items in order, one call at a time, and must not raise."""
        self._handle, self._seconds = handle, seconds
        self._items: list[T] = []
        self._handled_at = -math.inf
        self._adding, self._handling = threading.Lock(), threading.Lock()
        self._has_items = threading.Event()
        threading.Thread(target=self._flush_late, daemon=True).start()

    def add(self, item: T) -> None:
        with self._adding:
            self._items.append(item)
        if time.monotonic() > self._handled_at + self._seconds:
            self.flush()
        elif not self._has_items.is_set():
            self._has_items.set()

    def flush(self) -> None:
        with self._handling:
            with self._adding:
                items, self._items = self._items, []
            if items:
                self._handled_at = time.monotonic()
                self._handle(items)

    def _flush_late(self) -> None:
        while self._has_items.wait():
            time.sleep(self._seconds)
            self._has_items.clear()
            self.flush()
