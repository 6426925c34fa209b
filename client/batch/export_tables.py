"""The tables that `export` makes, with a row for each segment, speaker or recording."""

import itertools
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

from speechfleet.client.batch.saved import SavedResult
from speechfleet.client.batch.table_files import Column, Row, Table, common_type, type_of
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_TABLE_COLUMNS
from speechfleet.contract.results import (
    Diarization,
    Generation,
    Result,
    Segment,
    Speech,
    Transcript,
    all_warnings,
)
from speechfleet.contract.words import word_spans

Recordings = Iterable[tuple[str, SavedResult]]
#: Where a recording's own column comes from: `metadata` or `data`, and then the keys that lead to its value.
_Path = tuple[str, ...]

_SEGMENT_COLUMNS = [
    Column("file"),
    Column("start", float, decimals=3),
    Column("end", float, decimals=3),
    Column("speaker"),
    Column("text"),
]
_SPEAKER_COLUMNS = [
    Column("file"),
    Column("speaker"),
    Column("seconds", float, decimals=3),
    Column("share", float, decimals=4),
    Column("turns", int),
    Column("words", int),
    Column("interruptions", int),
]
_RECORDING_COLUMNS = [
    Column("file"),
    Column("duration", float, decimals=3),
    Column("language"),
    Column("warnings"),
    Column("metadata"),
    Column("summary"),
]


def _by_segment(recordings: Recordings) -> Table:
    rows = (
        (name, each.start, each.end, each.speaker, each.text)
        for name, saved in recordings
        for each in _segments(saved.result)
    )
    return Table(_SEGMENT_COLUMNS, rows)


def _segments(result: Result) -> list[Segment]:
    if isinstance(result, Diarization):
        return [
            Segment(start=each.start, end=each.end, speaker=each.speaker, text="") for each in result.turns
        ]
    return result.segments if isinstance(result, Transcript | Speech) else []


def _by_speaker(recordings: Recordings) -> Table:
    def rows() -> Iterator[Row]:
        for name, saved in recordings:
            talks = _talk_by_speaker(_segments(saved.result))
            total = sum(talk.seconds for talk in talks.values())
            for speaker, talk in talks.items():
                share = round(talk.seconds / total, 4) if total else None
                yield name, speaker, round(talk.seconds, 3), share, talk.turns, talk.words, talk.interruptions

    return Table(_SPEAKER_COLUMNS, rows())


@dataclass
class _Talk:
    seconds: float = 0.0
    turns: int = 0
    words: int = 0
    interruptions: int = 0
    #: When the speaker's latest stretch of speech, without a pause, starts and ends.
    start: float = -1
    end: float = -1


def _talk_by_speaker(segments: Sequence[Segment]) -> dict[str | None, _Talk]:
    talks: dict[str | None, _Talk] = defaultdict(_Talk)
    talking: set[str | None] = set()
    last = None
    for segment in sorted(segments, key=lambda each: each.start):
        now = segment.start
        talk = talks[segment.speaker]
        talking = {each for each in talking if talks[each].end > now}
        has_paused = talk.end < now
        if talk is not last:
            talk.turns += 1
            talk.interruptions += has_paused and any(talks[each].start < now for each in talking)
        talk.words += len(word_spans(segment.text))
        talk.seconds += max(0, segment.end - max(now, talk.end))
        talk.start = now if has_paused else talk.start
        talk.end = max(talk.end, segment.end)
        talking.add(segment.speaker)
        last = talk
    return talks


def _by_recording(recordings: Recordings) -> Table:
    """The columns are known only after the last recording, so the rows wait in a temporary file."""
    types: dict[_Path, type | None] = {}
    with ExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryFile("w+"))
        for name, saved in recordings:
            fixed_cells, own_cells = _recording_cells(name, saved)
            for path, value in own_cells.items():
                types[path] = common_type(types.get(path), type_of(value))
            if len(_RECORDING_COLUMNS) + len(types) > MAX_TABLE_COLUMNS:
                raise FleetError(
                    "too_large",
                    f"The fields of {name} take the table over the limit of {MAX_TABLE_COLUMNS:,} columns. "
                    "Give the recordings' metadata and answers the same keys.",
                )
            spool.write(json.dumps([fixed_cells, list(own_cells.items())]) + "\n")
        stack.pop_all()
    # An object's keys have columns, so it needs none of its own for the rows where it is null.
    parents = {path[:length] for path in types for length in range(len(path))}
    paths = [path for path in types if types[path] or path not in parents]
    paths.sort(key=lambda path: path[0] != "metadata")
    columns = [
        Column(name, types[path] or str) for path, name in zip(paths, _column_names(paths), strict=True)
    ]
    return Table([*_RECORDING_COLUMNS, *columns], _spooled_rows(spool, paths))


def _spooled_rows(spool: IO[str], paths: Sequence[_Path]) -> Iterator[Row]:
    with spool:
        spool.seek(0)
        for line in spool:
            # NaN and Infinity are not JSON, so other programs couldn't read them.
            fixed_cells, own_items = json.loads(line, parse_constant=lambda _: None)
            own_cells = {tuple(path): value for path, value in own_items}
            yield [*fixed_cells, *map(own_cells.get, paths)]


def _recording_cells(name: str, saved: SavedResult) -> tuple[Row, dict[_Path, Any]]:
    """The cells of `_RECORDING_COLUMNS`, and those that come from the recording's metadata and answers."""
    result = saved.result
    answers = [each for each in (result, *result.then) if isinstance(each, Generation)]
    texts = [each.text for each in answers if each.data is None]
    objects = [each.data for each in answers if each.data is not None]
    own_cells = dict(_flattened(("metadata",), result.metadata or {}))
    for number, data in enumerate(objects, start=1):
        own_cells.update(_flattened(("data" if number == 1 else f"data_{number}",), data))
    for number, text in enumerate(texts[1:], start=2):
        own_cells[f"summary_{number}",] = text
    summary: str | None
    if texts:
        summary = texts[0]
    elif isinstance(own_cells.get(("data", "summary")), str):
        summary = own_cells.pop(("data", "summary"))
    else:
        summary = answers[0].text if answers else None
    duration = vars(result).get("duration") if "duration" in saved.fields else None
    warnings = ", ".join(dict.fromkeys(each.code for each in all_warnings(result))) or None
    return [name, duration, vars(result).get("language"), warnings, result.metadata, summary], own_cells


def _flattened(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened((*path, key), each)
    else:
        yield path, value


def _column_names(paths: Sequence[_Path]) -> Iterator[str]:
    """`customer` where that is unique, else `metadata.customer`, else with a number. Case is ignored, as in SQL."""
    short_names = [".".join(path[1:]) for path in paths]
    taken = {column.name for column in _RECORDING_COLUMNS}
    uses = Counter(itertools.chain(taken, map(str.casefold, short_names)))
    for path, short in zip(paths, short_names, strict=True):
        wanted = short if short and uses[short.casefold()] == 1 else ".".join(path)
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([wanted], numbered) if each.casefold() not in taken)
        taken.add(name.casefold())
        yield name


TABLES: dict[str, Callable[[Recordings], Table]] = {
    "segment": _by_segment,
    "speaker": _by_speaker,
    "recording": _by_recording,
}
