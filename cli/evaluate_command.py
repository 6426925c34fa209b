"""The declaration of `evaluate`."""

import typer

app = typer.Typer()
