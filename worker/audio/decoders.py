"""Sharing a worker's decoder processes between its recordings, and between the blocks of one."""

import io
import itertools
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import IO

from speechfleet.worker.audio.blocks import Block, Cursor
from speechfleet.worker.audio.container import bad_audio
from speechfleet.worker.audio.decoder_process import Bytes, DecoderProcess, ProcessLost, Wanted
from speechfleet.worker.audio.source import Source

#: Each cursor reads all of the file that lies before its blocks, so more would gain little.
MOST_CURSORS = 8
#: Processes decode a recording of this length.
_LONG_SECONDS = 240
#: And shorter ones, while decoding has taken this share of a core over about this many seconds.
_BUSY_SHARE, _RECENT_SECONDS = 0.2, 5


@dataclass(eq=False)
class _Decoder:
    #: None decodes on the thread that asks.
    process: DecoderProcess | None
    is_busy: bool = False
    #: The cursors that its process may forget.
    closed: list[int] = field(default_factory=list)


class Decoders:
    """Up to one process for each thread, started as they are needed. With one thread there is none."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.changed = threading.Condition()
        self.ids = itertools.count()
        self._processes: list[_Decoder] = []
        self._spent, self._spent_at = 0.0, time.monotonic()

    def uses_processes(self, seconds: float) -> bool:
        """For a recording of this length."""
        is_busy = self._recently_spent() >= _BUSY_SHARE * _RECENT_SECONDS
        return self.threads > 1 and (is_busy or seconds >= _LONG_SECONDS)

    def note_time(self, seconds: float) -> None:
        self._spent, self._spent_at = self._recently_spent() + seconds, time.monotonic()

    def free(self, besides: list[_Decoder], seconds: float) -> _Decoder | None:
        """Call it with the lock."""
        if not self.uses_processes(seconds):
            return _Decoder(None)
        found = next((each for each in self._processes if not (each.is_busy or each in besides)), None)
        if found is None and len(self._processes) < self.threads:
            self._processes.append(found := _Decoder(DecoderProcess()))
        return found

    def _recently_spent(self) -> float:
        return self._spent * math.exp((self._spent_at - time.monotonic()) / _RECENT_SECONDS)

    def close(self) -> None:
        for decoder in self._processes:
            assert decoder.process
            decoder.process.close()


@dataclass(eq=False)
class _Place:
    """One decoder's cursor in one recording."""

    id: int
    decoder: _Decoder
    #: The first block that it can read without starting over.
    next: int = 0
    files: ExitStack = field(default_factory=ExitStack)
    #: After its first read, it has a local cursor or one in a decoder process.
    cursor: Cursor | None = None
    file: IO[bytes] | None = None

    @property
    def is_lost(self) -> bool:
        """Its process has ended, as for idleness, and the cursor with it."""
        process = self.decoder.process
        return process is not None and not (self.decoder.is_busy or process.is_running)


class BlockReader:
    """Reads one recording's blocks, from any number of threads."""

    def __init__(self, source: Source, channels: int | None, decoders: Decoders) -> None:
        self._source, self._channels, self._decoders = source, channels, decoders
        self._places: list[_Place] = []
        self._waiting: list[int] = []
        #: Known once a block has been read.
        self._passes_quickly = False

    @property
    def is_shared(self) -> bool:
        """Whether several processes may read its blocks at once."""
        return self._passes_quickly and self._decoders.uses_processes(self._source.seconds)

    @property
    def position(self) -> int:
        """The block after the furthest that has been asked for."""
        return max((place.next for place in self._places), default=0)

    def read(self, number: int, meanwhile: Callable[[], None]) -> Block:
        """Read a block. `meanwhile` is called while earlier audio is skipped. If it raises, the position is kept."""
        with (changed := self._decoders.changed):
            self._waiting.append(number)
            place = changed.wait_for(lambda: number == min(self._waiting) and self._place_for(number))
            assert isinstance(place, _Place)
            self._waiting.remove(number)
            place.decoder.is_busy, place.next = True, number + 1
            changed.notify_all()
        try:
            started = time.monotonic()
            while (block := self._read(place, number)) is None:
                meanwhile()
                started = time.monotonic()  # More processes would not pass over it any sooner.
            self._decoders.note_time(time.monotonic() - started)
            self._passes_quickly = block.passes_quickly
            return block
        except BaseException:
            place.next = number
            raise
        finally:
            with changed:
                place.decoder.is_busy = False
                changed.notify_all()

    def close(self) -> None:
        with self._decoders.changed:
            places, self._places = self._places, []
            for place in places:
                place.decoder.closed += [place.id] if place.file else []
        for place in places:
            place.files.close()

    def _place_for(self, number: int) -> _Place | None:
        """The free cursor that is nearest before the block, else a new one. One starts over only if all are past it."""
        is_shared = self.is_shared
        for place in [each for each in self._places if each.is_lost]:
            self._places.remove(place)
            place.files.close()
        places = [place for place in self._places if place.decoder.process or not is_shared]
        before = [place for place in places if place.next <= number]
        if free := [place for place in before if not place.decoder.is_busy]:
            return max(free, key=lambda place: place.next)
        has_room = len(places) < (MOST_CURSORS if is_shared else 1)
        if has_room and (
            decoder := self._decoders.free([place.decoder for place in places], self._source.seconds)
        ):
            self._places.append(place := _Place(next(self._decoders.ids), decoder))
            return place
        return None if before else next((place for place in places if not place.decoder.is_busy), None)

    def _read(self, place: _Place, number: int) -> Block | None:
        if (process := place.decoder.process) is None:
            if place.cursor is None:
                place.cursor = Cursor(self._source, self._channels)
                place.files.callback(place.cursor.close)
            return place.cursor.read(number)
        file = place.file = place.file or place.files.enter_context(self._source.open())

        def supply(asked: Bytes) -> bytes | int:
            if asked.start is None:
                return file.seek(0, io.SEEK_END)
            file.seek(asked.start)
            return file.read(asked.count)

        with self._decoders.changed:
            closed, place.decoder.closed = place.decoder.closed, []
        wanted = Wanted(place.id, self._source.name, self._source.track, self._channels, number, closed)
        with suppress(ProcessLost):
            return process.read(wanted, supply)
        try:
            return process.read(wanted, supply)
        except ProcessLost as error:
            raise bad_audio(self._source.name, "ended its decoder's process, or that was killed.") from error
