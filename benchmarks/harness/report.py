"""The suites' command-line options, their Markdown tables, and the CPU that the figures were measured on."""

import argparse
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from speechfleet.host.cpus import usable_cores


def options_parser(description: str | None, measures: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("speech", type=speech_folder)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    return parser


def speech_folder(name: str) -> Path:
    """An argparse type for the folder of labelled speech."""
    if not Path(name, "clips").is_dir():
        raise argparse.ArgumentTypeError(
            "give the folder of labelled speech: make bench SPEECH=/path/to/speech"
        )
    return Path(name).resolve()


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        for row in (header, ["---"] * len(header), *rows):
            print("|", " | ".join(row), "|")
    print(flush=True)


def describe_cpu() -> str:
    path = Path("/proc/cpuinfo")
    if not path.exists():
        return f"{platform.machine()}, {usable_cores()} cores"
    fields = dict(re.findall(r"(.+?)\s*: (.*)", path.read_text()))
    name = fields.get("model name", platform.machine())
    flags = set(fields.get("flags", "").split()) & {"avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8"}
    family = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    return f"{name} ({family}; {' '.join(sorted(flags))}), {usable_cores()} cores"
