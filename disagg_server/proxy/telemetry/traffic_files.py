"""`proxy.record_dir`: each answered request as a line of a trace, with no text."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.recording import FORMAT, VERSION, RecordedRequest
from disagg_server.proxy.telemetry.line_writer import LineWriter, check_folder, process_name
from disagg_server.proxy.telemetry.record import PromptOutline, RequestRecord

_PREFIX = "disagg-trace-"
_FILES = 16  # that fill the folder, so that deleting the oldest loses little
_HASH_BYTES = 6  # any JSON reader keeps such a number exact


def new_salt() -> bytes:
    return secrets.token_bytes(32)


class TrafficFiles:
    """Writes this process's part of the recording."""

    def __init__(self, folder: str, settings: ProxySettings, salt: bytes | None) -> None:
        """`salt` is that of the proxy's other processes. It is never written anywhere."""
        if settings.record_salt is not None:
            salt = hashlib.sha256(settings.record_salt.get_secret_value().encode()).digest()
        self._hasher = hashlib.blake2s(key=salt or new_salt(), digest_size=_HASH_BYTES)
        path = check_folder("proxy.record_dir", folder)
        append = _Folder(path, settings.record_max_bytes).append
        self._writer = LineWriter("Recorded requests", path, append)

    def add(
        self, record: RequestRecord, samples: Sequence[PromptOutline], counted: int | None
    ) -> None:
        """`counted` is the prompt's length, if a worker has told it."""
        arrived_at = time.time() - (time.monotonic() - record.arrived_at)
        if any(each is not samples[0] for each in samples):
            counted = None  # it is of one prompt, or of them all
        for sample in dict.fromkeys(samples):
            tokens, conversation = counted or sample.tokens, sample.conversation
            line = RecordedRequest(
                FORMAT,
                VERSION,
                round(arrived_at, 6),
                round(record.ended_at - record.arrived_at, 6),
                tokens,
                round(record.output_tokens / len(samples)),
                record.model,
                record.tenant.name,
                self._hash(conversation.encode(errors="replace")) if conversation else None,
                round(sample.hashed_share * tokens),
                tuple([self._hash(key.to_bytes(8)) for key in sample.keys]),
            )
            encoded = msgspec.json.encode(line)
            for _ in range(samples.count(sample)):
                self._writer.add(encoded)

    async def close(self) -> None:
        await self._writer.close()

    def _hash(self, data: bytes) -> int:
        hasher = self._hasher.copy()
        hasher.update(data)
        return int.from_bytes(hasher.digest())


class _Folder:
    """Keeps the recording within its size by deleting the oldest files, whoever wrote them."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._name = f"{_PREFIX}{process_name()}-{secrets.token_hex(2)}"
        self._number = self._size = 0

    def append(self, lines: Sequence[bytes]) -> None:
        files: dict[int, list[bytes]] = {}
        for line in lines:
            if self._size >= self._max_bytes / _FILES:
                self._number, self._size = self._number + 1, 0
            files.setdefault(self._number, []).append(line)
            self._size += len(line)
        for number, part in files.items():
            data = b"".join(part)
            self._trim(self._max_bytes - len(data))
            try:
                with (self._path / f"{self._name}-{number:06}.jsonl").open("ab") as file:
                    file.write(data)
            except OSError:
                self._size = self._max_bytes  # a new file, since this one may end in half a line
                raise
        self._trim(self._max_bytes)  # others may have written meanwhile

    def _trim(self, most: int) -> None:
        files = []
        for path in self._path.glob(f"{_PREFIX}*.jsonl"):
            with suppress(FileNotFoundError):
                stat = path.stat()
                files.append((stat.st_mtime_ns, path, stat.st_size))
        total = 0
        for _, path, size in sorted(files, reverse=True):
            if (total := total + size) > most:
                path.unlink(missing_ok=True)
