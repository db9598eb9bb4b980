"""The format of all that is written to the store: a version, a checksum, and then the content."""

import logging
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_64_digest

log = logging.getLogger(__name__)

VERSION = 1
_HEAD_BYTES = 9

T = TypeVar("T")


def as_record(content: bytes) -> bytes:
    return b"%c%b%b" % (VERSION, xxh3_64_digest(content), content)


class RecordReader:
    """Reads records, and skips those that it cannot use. Each cause is logged once."""

    def __init__(self) -> None:
        self.skipped = 0
        self._logged: set[str] = set()

    def content(self, record: bytes) -> bytes | None:
        content = record[_HEAD_BYTES:]
        if record[:1] != b"%c" % VERSION:
            self.skip(f"its format is not version {VERSION}. Do the replicas run other releases?")
        elif record[1:_HEAD_BYTES] != xxh3_64_digest(content):
            self.skip_damaged()
        else:
            return content
        return None

    def decode(self, data: bytes | msgspec.Raw, type: type[T] | Any) -> T | None:
        try:
            value: T = msgspec.msgpack.decode(data, type=type)
        except (ValueError, msgspec.DecodeError, RecursionError):
            self.skip_damaged()
            return None
        return value

    def skip_damaged(self) -> None:
        self.skip("it is damaged, or was written by another release.")

    def skip(self, cause: str) -> None:
        """`cause` must be one of a few fixed sentences."""
        self.skipped += 1
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning("A record in the shared state was skipped, as more may be: %s", cause)
