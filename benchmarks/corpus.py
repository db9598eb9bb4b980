"""Finds public traces, which are not kept in this repository."""

from pathlib import Path

import click

from benchmarks.verdict import Skipped

corpus_option = click.option(
    "--corpus",
    envvar="DISAGG_CORPUS",
    show_envvar=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that has the traces, in itself or in traces/.",
)


def find_trace(corpus: Path | None, name: str) -> Path | Skipped:
    if corpus is None:
        return Skipped(f"this needs {name}. Give its folder with --corpus or DISAGG_CORPUS.")
    found = (each for each in (corpus / name, corpus / "traces" / name) if each.exists())
    return next(found, Skipped(f"there is no {name} in {corpus} or in its traces/."))
