"""Coalescing many items into one call, such as one Redis script for many commits, without delaying a lone item."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Coalescer(Generic[T]):
    """Handles an item at once, unless the last call was under `seconds` ago. The item then waits for others."""

    def __init__(self, handle: Callable[[list[T]], None], seconds: float) -> None:
        """`handle` gets the items in order, one call at a time, and must not raise."""
        self._handle, self._seconds = handle, seconds
        self._items: list[T] = []
        self._handled_at = -math.inf
        self._items_lock = threading.Lock()
        self._handle_lock = threading.Lock()
        self._has_items = threading.Event()
        threading.Thread(target=self._flush_late, daemon=True).start()

    def add(self, item: T) -> None:
        with self._items_lock:
            self._items.append(item)
        if time.monotonic() > self._handled_at + self._seconds:
            self.flush()
        elif not self._has_items.is_set():
            self._has_items.set()

    def flush(self) -> None:
        with self._handle_lock:
            with self._items_lock:
                items, self._items = self._items, []
            if items:
                self._handled_at = time.monotonic()
                self._handle(items)

    def _flush_late(self) -> None:
        while self._has_items.wait():
            time.sleep(self._seconds)
            self._has_items.clear()
            self.flush()
