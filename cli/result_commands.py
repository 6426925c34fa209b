"""The declarations of the commands that work on saved results, with no fleet."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli.options import Config, MaxLineChars, MaxLines, OutFolder, RenderFormat, SpeakerLabels

app = typer.Typer()


class TableRows(StrEnum):
    segment = "segment"
    speaker = "speaker"
    recording = "recording"


@app.command()
def render(
    transcripts: Annotated[list[Path], Argument(metavar="TRANSCRIPT.json...", help="Or - for stdin.")],
    format: Annotated[
        list[RenderFormat] | None,
        Option(case_sensitive=False, help="Repeatable, with --out. [default: text]"),
    ] = None,
    max_line_chars: MaxLineChars = 42,
    max_lines: MaxLines = 2,
    speaker_labels: SpeakerLabels = True,
    out: OutFolder = None,
    config: Config = None,
) -> None:
    """Write saved transcripts in another format, with no fleet."""
    from speechfleet.cli.outputs import ResultWriter
    from speechfleet.cli.render import render_files

    formats = [each.value for each in format or [RenderFormat.text]]
    writer = ResultWriter(formats, out, max_line_chars, max_lines, speaker_labels)
    raise typer.Exit(render_files(transcripts, writer))


@app.command()
def edit(
    paths: Annotated[
        list[Path], Argument(metavar="(FILE.json|DIR)...", help="Transcripts, or folders such as a batch's.")
    ],
    replace: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Replace a word or a phrase. Repeat it.")
    ] = None,
    speaker: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a speaker. Repeat it.")
    ] = None,
    config: Config = None,
) -> None:
    """Correct saved transcripts, and write their other formats again, with no fleet."""
    from speechfleet.cli.batch import run_edit

    raise typer.Exit(run_edit(paths, replace or [], speaker or []))


@app.command()
def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A batch's outputs, or a folder of JSON results.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .jsonl or .parquet file.")],
    by: Annotated[TableRows, Option(case_sensitive=False, help="What a row stands for.")] = TableRows.segment,
    config: Config = None,
) -> None:
    """Write one table of a batch's segments, speakers or recordings, with no fleet."""
    from speechfleet.cli.batch import run_export

    raise typer.Exit(run_export(folder, out, by.value))
