"""A benchmark's options and tables, and the processor that they are from."""

import argparse
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from speechfleet.host.cpus import usable_cores


def options_parser(description: str | None, parts: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("speech", type=_speech_folder)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    return parser


def _speech_folder(name: str) -> Path:
    if not Path(name, "clips").is_dir():
        raise argparse.ArgumentTypeError(
            "give the folder of labelled speech: make bench SPEECH=/path/to/speech"
        )
    return Path(name).resolve()


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows) if rows else ():
        print("|", " | ".join(row), "|")
    print(flush=True)


def describe_cpu() -> str:
    if not (path := Path("/proc/cpuinfo")).exists():
        return f"{platform.machine()}, {usable_cores()} cores"
    fields = dict(re.findall(r"(.+?)\s*: (.*)", path.read_text()))
    name = fields.get("model name", platform.machine())
    flags = set(fields.get("flags", "").split()) & {"avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8"}
    family = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    return f"{name} ({family}; {' '.join(sorted(flags))}), {usable_cores()} cores"
