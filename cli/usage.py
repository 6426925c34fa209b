"""`usage`."""

from datetime import datetime

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit, emit_table, say

_HEADER = ("DAY", "KEY", "UNIT", "JOBS", "AUDIO SECONDS", "CHARACTERS", "TOKENS", "DEVICE SECONDS")


def show_usage(since: datetime | None, until: datetime | None, *, as_json: bool) -> None:
    with Session("records") as session:
        found = session.usage(since=since and since.date(), until=until and until.date())
    if as_json:
        emit(f"[{','.join(each.model_dump_json() for each in found)}]\n")
        return
    rows = [
        (
            *(each.day, each.key or "-", each.unit, f"{each.jobs:,}", f"{each.audio_seconds:,.1f}"),
            *(f"{each.characters:,}", f"{each.tokens:,}", f"{each.device_seconds:,.1f}"),
        )
        for each in found
    ]
    if rows:
        emit_table([_HEADER, *rows])
    else:
        say("Nothing has been used.")
