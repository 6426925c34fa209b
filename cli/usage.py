"""`usage`."""

from datetime import datetime

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit_json_list, emit_table, say

_HEADER = ("DAY", "KEY", "UNIT", "JOBS", "AUDIO SECONDS", "CHARACTERS", "TOKENS", "DEVICE SECONDS")


def show_usage(since: datetime | None, until: datetime | None, *, as_json: bool) -> None:
    with Session("records") as session:
        found = session.usage(since=since.date() if since else None, until=until.date() if until else None)
    if as_json:
        emit_json_list(found)
        return
    rows = [
        (
            each.day,
            each.key or "-",
            each.unit,
            f"{each.jobs:,}",
            f"{each.audio_seconds:,.1f}",
            f"{each.characters:,}",
            f"{each.tokens:,}",
            f"{each.device_seconds:,.1f}",
        )
        for each in found
    ]
    if rows:
        emit_table([_HEADER, *rows])
    else:
        say("Nothing has been used.")
