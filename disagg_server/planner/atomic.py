"""Writing a file in one step, so that no ending of this process leaves half of it."""

import os
import shutil
from pathlib import Path

from disagg_server.common.core.errors import StartupError


def write_bytes(path: Path, data: bytes) -> None:
    """Replace a file atomically. It keeps its mode, and a symbolic link keeps its target."""
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        # A pipe or a device cannot be replaced. Anything else raises the usual error here.
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        partial.write_bytes(data)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    try:
        write_bytes(path, text.encode(errors="replace"))
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
