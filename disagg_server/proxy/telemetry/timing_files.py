"""`perf_metrics_output_dir`: a line of JSON for each request, written off the event loop."""

import asyncio
import logging
import os
import socket
import time
from pathlib import Path
from typing import Any

import msgspec

from disagg_server.common.core.errors import StartupError

log = logging.getLogger(__name__)

_GAP_SECONDS = 0.5
_MAX_WAITING = 100_000
_encode = msgspec.json.Encoder().encode_lines


def check_folder(folder: str) -> Path:
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        raise StartupError(
            f"perf_metrics_output_dir: cannot write in {folder}: {error.strerror}"
        ) from error
    return path


class TimingFile:
    """A buffered writer of timing lines. If the disk is slow or full, it drops lines."""

    def __init__(self, folder: str) -> None:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"perf_metrics-disagg-{socket.gethostname()}-{os.getpid()}-{stamp}.jsonl"
        self._path = check_folder(folder) / name
        self._waiting: list[dict[str, Any]] = []
        self._writer: asyncio.Task[None] | None = None
        self._losing = False

    def add(self, line: dict[str, Any]) -> None:
        if len(self._waiting) >= _MAX_WAITING:
            self._lose("the disk is too slow")
            return
        self._waiting.append(line)
        if self._writer is None:
            self._writer = asyncio.create_task(self._write_all())

    async def close(self) -> None:
        if self._writer is not None:
            await asyncio.wait([self._writer], timeout=5)

    async def _write_all(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GAP_SECONDS)
            lines, self._waiting = self._waiting, []
            try:
                await asyncio.to_thread(self._append, _encode(lines))
                self._losing = False
            except OSError as error:
                self._lose(str(error.strerror))
        self._writer = None

    def _append(self, data: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(data)

    def _lose(self, why: str) -> None:
        if not self._losing:
            log.warning("Timings are being lost, and not written to %s: %s", self._path, why)
        self._losing = True
