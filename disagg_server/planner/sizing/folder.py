"""The folder that a plan is written to. No file of the user's, and no edit, is ever replaced."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from disagg_server.common.core.errors import StartupError
from disagg_server.planner import atomic
from disagg_server.planner.manifest import Manifest

CONFIG, REPORT, MANIFEST = "config.yaml", "report.html", "manifest.yaml"
AGGREGATED = "aggregated.yaml"  # a second config, where aggregated serving is cheaper

_RECORD = ".plan.sha256"  # as `sha256sum` would write it


def check_free(folder: Path, names: Iterable[str], source: Path | None) -> None:
    """`source` is a file that the plan reads."""
    for name in names:
        path = folder / name
        if not os.path.exists(path):
            continue
        if source and path.samefile(source):
            raise StartupError(f"{path} would be overwritten. Give -o another folder.")
        if not _is_as_written(path):
            raise StartupError(
                f"{path} would be overwritten, and it is not as `plan` left it. "
                "Move it, or give -o another folder."
            )


def save(folder: Path, texts: Mapping[str, str], manifest: Manifest | None) -> list[Path]:
    paths = [folder / name for name in texts]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            atomic.write_text(folder / name, text)
        if manifest:
            manifest.save(folder / MANIFEST)
            paths.append(folder / MANIFEST)
        for path in (folder / MANIFEST, folder / AGGREGATED):
            if path not in paths and _is_as_written(path):  # it has an earlier plan's counts
                path.unlink()
        atomic.write_text(folder / _RECORD, "".join(f"{_entry(path)}\n" for path in paths))
    except OSError as error:
        raise StartupError(f"cannot write in {folder}: {error.strerror}") from None
    return paths


def _is_as_written(path: Path) -> bool:
    try:
        record = path.with_name(_RECORD).read_text(errors="replace")
        return path.is_file() and _entry(path) in record.splitlines()
    except OSError:
        return False


def _entry(path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}"
