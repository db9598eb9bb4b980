"""Lines that go to disk off the event loop. If the disk is slow or full, they are dropped."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from disagg_server.common.core.errors import StartupError

log = logging.getLogger(__name__)

_GAP_SECONDS = 0.5
_MAX_WAITING_BYTES = 64 << 20


def check_folder(key: str, folder: str) -> Path:
    """`key` is the setting that names it."""
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        raise StartupError(f"{key}: cannot write in {folder}: {error.strerror}") from error
    return path


def process_name() -> str:
    """For the name of a file that no other process writes."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return f"{socket.gethostname()}-{os.getpid()}-{stamp}"


class LineWriter:
    """Gathers lines, and gives them to `append` in a thread."""

    def __init__(self, what: str, path: Path, append: Callable[[Sequence[bytes]], None]) -> None:
        """`what` and `path` are for the warning."""
        self._what, self._path, self._append = what, path, append
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._writer: asyncio.Task[None] | None = None
        self._losing = False

    def add(self, line: bytes) -> None:
        if self._waiting_bytes >= _MAX_WAITING_BYTES:
            self._lose("the disk is too slow")
            return
        self._waiting.append(line + b"\n")
        self._waiting_bytes += len(line)
        if self._writer is None:
            self._writer = asyncio.create_task(self._write_all())

    async def close(self) -> None:
        if self._writer is not None:
            await asyncio.wait([self._writer], timeout=5)

    async def _write_all(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GAP_SECONDS)
            lines, self._waiting, self._waiting_bytes = self._waiting, [], 0
            try:
                await asyncio.to_thread(self._append, lines)
                self._losing = False
            except OSError as error:
                self._lose(str(error.strerror))
        self._writer = None

    def _lose(self, why: str) -> None:
        if not self._losing:
            log.warning("%s are being lost, and not written to %s: %s", self._what, self._path, why)
        self._losing = True
