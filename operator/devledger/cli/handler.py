"""`devledger handler`."""

import typer

app = typer.Typer()
