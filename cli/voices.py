"""`voices`."""

import sys
from pathlib import Path

from speechfleet.cli.session import Session
from speechfleet.cli.terminal import emit_json_list, emit_table, format_time, say, usage_error
from speechfleet.contract.voices import VoiceInfo


def add(name: str, audio: str) -> None:
    with Session("records") as session:
        _print_enrolled(session.voices.add(name, sys.stdin.buffer if audio == "-" else audio))


def list_voices(*, as_json: bool) -> None:
    with Session("records") as session:
        voices = session.voices.list()
    if as_json:
        emit_json_list(voices)
        return
    rows = [
        (
            voice.name,
            str(voice.generation),
            f"built into {voice.unit}" if voice.unit else f"{voice.seconds:.1f} s of audio",
            format_time(voice.created),
        )
        for voice in voices
    ]
    emit_table([("NAME", "GENERATION", "SOURCE", "ADDED"), *rows])


def remove(name: str) -> None:
    with Session("records") as session:
        session.voices.remove(name)
    say(f"Removed {name.strip()}.")


def export(name: str, file: Path) -> None:
    if str(file) == "-":
        raise usage_error("A voice is exported to a file. Give its name.")
    with Session("records") as session:
        session.voices.export(name, file)
    say(f"Wrote {file}")


def import_(file: str, name: str | None) -> None:
    with Session("records") as session:
        _print_enrolled(session.voices.import_(sys.stdin.buffer if file == "-" else file, name))


def _print_enrolled(voice: VoiceInfo) -> None:
    say(f"Enrolled {voice.name}, generation {voice.generation}.")
