"""The declarations of the commands that work on saved results, with no fleet."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli.options import Config, MaxLineChars, MaxLines, OutFolder, RenderFormat

app = typer.Typer()


@app.command()
def render(
    transcripts: Annotated[list[Path], Argument(metavar="TRANSCRIPT.json...", help="Or - for stdin.")],
    format: Annotated[
        list[RenderFormat] | None,
        Option(case_sensitive=False, help="Repeatable, with --out. [default: text]"),
    ] = None,
    max_line_chars: MaxLineChars = 42,
    max_lines: MaxLines = 2,
    out: OutFolder = None,
    config: Config = None,
) -> None:
    """Write saved transcripts in another format, with no fleet."""
    from speechfleet.cli.outputs import ResultWriter
    from speechfleet.cli.render import render_files

    writer = ResultWriter(
        [each.value for each in format or [RenderFormat.text]], out, max_line_chars, max_lines
    )
    raise typer.Exit(render_files(transcripts, writer))


@app.command()
def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A batch's outputs.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv or a .jsonl file.")],
    config: Config = None,
) -> None:
    """Write one table of a batch's segments, with no fleet."""
    from speechfleet.cli.batch import run_export

    raise typer.Exit(run_export(folder, out))
