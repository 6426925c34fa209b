"""`evaluate`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from speechfleet.cli.batch import ProgressDisplay, printing_batch_log
from speechfleet.cli.session import Session
from speechfleet.cli.terminal import count_of, emit, emit_json_list, emit_table, printable, say, usage_error
from speechfleet.client.evaluation.results import UnitEvaluation
from speechfleet.client.evaluation.run import Evaluation
from speechfleet.client.evaluation.scoring import Difference
from speechfleet.contract.string_fields import split_list

#: The terminal gets this much of a file's differences. The file of scores has them all.
_SHOWN_DIFFERENCES = 5
_SHOWN_CHARACTERS = 60


def run_evaluate(
    manifest: str,
    units: Sequence[str],
    hours_per_day: float | None,
    language: str | None,
    out: Path | None,
    *,
    redo: bool,
    as_json: bool,
) -> int:
    """Evaluate the units one after another, and return the command's exit status."""
    if hours_per_day is not None and not 0 < hours_per_day < math.inf:
        raise usage_error("--hours-per-day must be a number above 0.")
    if not (names := split_list(",".join(units))):
        raise usage_error("--unit needs a unit's name.")
    found = []
    with Session() as session, printing_batch_log():
        evaluation = Evaluation(session.transport, manifest, names, out, language)
        try:
            for unit in evaluation.units:
                say(f"Evaluating {unit}.")
                with ProgressDisplay() as display:
                    found.append(evaluation.run(unit, hours_per_day, display.show, redo=redo))
        except KeyboardInterrupt:
            say(f"Stopped. To go on, repeat this command{' without --redo' if redo else ''}.")
            raise
    if as_json:
        emit_json_list(found)
    else:
        _print_table(found, hours_per_day)
        emit("".join(f"{printable(line)}\n" for each in found for line in _worst_files(each)))
    _print_notes(found, evaluation.out)
    return 1 if any(each.failed for each in found) else 0


def _print_table(found: Sequence[UnitEvaluation], hours_per_day: float | None) -> None:
    rows = [["UNIT", "MODEL", "WER", "FILES", "FAILED", "ONE WORKER"]]
    if hours_per_day:
        rows[0].append(f"WORKERS FOR {hours_per_day:,.10g} H A DAY")
    for each in found:
        rate = each.audio_seconds_per_second
        row = [each.unit, each.model, f"{each.wer:.2f}%", f"{each.files:,}", f"{each.failed:,}"]
        row.append(f"{rate:,.1f}x real time" if rate else "unknown")
        if hours_per_day:
            row.append(f"{each.workers:,}" if each.workers else "unknown")
        rows.append(row)
    emit_table(rows)


def _worst_files(found: UnitEvaluation) -> Iterator[str]:
    if found.worst:
        yield f"\nThe worst files of {found.unit}, as [reference -> transcript]:"
    for file in found.worst:
        yield f"  {file.file}: {file.wer:.1f}%, {count_of(file.errors, 'error')} in {count_of(file.words, 'word')}"
        yield from (f"    {_describe(each)}" for each in file.differences[:_SHOWN_DIFFERENCES])
        if len(file.differences) > _SHOWN_DIFFERENCES:
            yield f"    and {len(file.differences) - _SHOWN_DIFFERENCES:,} more"


def _describe(difference: Difference) -> str:
    return (
        f"{difference.after} [{_shorten(difference.reference)} -> {_shorten(difference.transcript)}]".lstrip()
    )


def _shorten(words: str) -> str:
    return f"{words[:_SHOWN_CHARACTERS]}..." if len(words) > _SHOWN_CHARACTERS else words or "(nothing)"


def _print_notes(found: Sequence[UnitEvaluation], out: Path) -> None:
    for each in found:
        if each.failed:
            say(
                f"{each.unit}: {count_of(each.failed, 'file')} failed, and counted as having every word wrong."
            )
    if any(each.done_before for each in found):
        say(
            "Transcripts of an earlier run were reused. If a unit or its workers have changed since, use --redo."
        )
    say(f"The transcripts and each file's differences are in {out}")
