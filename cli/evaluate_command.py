"""The declaration of `evaluate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from speechfleet.cli.options import AsJson, Config

app = typer.Typer()


@app.command()
def evaluate(
    manifest: Annotated[
        str,
        Argument(metavar="MANIFEST", help="A CSV, TSV or JSON Lines file with the columns audio and text."),
    ],
    units: Annotated[
        list[str],
        Option("--unit", metavar="U", help="A unit to score. Repeat it, or separate names by commas."),
    ],
    hours_per_day: Annotated[
        float | None, Option(metavar="N", help="Also say how many workers this much audio needs.")
    ] = None,
    language: Annotated[str | None, Option(help="The language of the rows that give none.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="For the transcripts and scores. [default: a folder in ./evaluations]"),
    ] = None,
    redo: Annotated[bool, Option("--redo", help="Also rerun the finished rows.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Compare units' word errors and speed. Run it again to resume."""
    from speechfleet.cli.evaluate import run_evaluate

    raise typer.Exit(run_evaluate(manifest, units, hours_per_day, language, out, redo=redo, as_json=as_json))
