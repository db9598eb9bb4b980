"""`scripts/interop fuzz`: atheris on the code that reads a worker's bytes."""

import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import click

from benchmarks.envs import ENVS, ensure_env

_TARGETS = ("http", "sse", "relay")
_LIBRARIES = ("h11", "httptools", "msgspec", "pydantic", "xxhash")


@click.command()
@click.argument("targets", nargs=-1, type=click.Choice(_TARGETS))
@click.option("--seconds", type=click.IntRange(1), default=180, show_default=True, help="For each.")
def fuzz(targets: tuple[str, ...], seconds: int) -> None:
    """Fuzz the HTTP client, the SSE framing and the relay with atheris.

    The targets are in tests/fuzz/targets.py. Keep what it finds in tests/fuzz/test_targets.py.
    """
    pinned = [f"{name}=={metadata.version(name)}" for name in _LIBRARIES]
    python = ensure_env("atheris", ["atheris", *pinned]) / "bin/python"
    failed = False
    for name in targets or _TARGETS:
        corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
        options = [f"-max_total_time={seconds}", "-max_len=1024", f"-artifact_prefix={corpus}/"]
        done = subprocess.run(
            [python, "-m", "tests.fuzz.run_atheris", name, corpus, *options],
            cwd=ENVS.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        failed |= done.returncode != 0
        lines = [line for line in done.stdout.splitlines() if not line.startswith("#")]
        click.echo(f"{name}: " + "\n".join(lines[-30:] if done.returncode else lines[-1:]))
    raise SystemExit(failed)
