"""Admin edits, which every replica keeps in full, and signs when it shares them.

What is shared is the outcome of the edits for each worker, of which the latest wins. So a document
can arrive twice, late or not at all, and any replica can write it to an empty store again.
"""

import hmac
import logging
from time import time
from typing import NamedTuple

from msgspec import Struct
from msgspec.msgpack import encode
from msgspec.structs import replace

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import WorkerEdits
from disagg_server.proxy.multiprocess.shared_state.channel import Channel
from disagg_server.proxy.multiprocess.shared_state.connection import Connection
from disagg_server.proxy.multiprocess.shared_state.key_derivation import derive
from disagg_server.proxy.multiprocess.shared_state.records import RecordReader, as_record

log = logging.getLogger(__name__)

# A signature expires, so that an old document cannot be replayed to a replica that has just
# started. Running replicas sign theirs again long before that.
_VALID_SECONDS, _SIGN_EVERY_SECONDS = 15 * 60, 60
# How long it is remembered that a worker's edits were undone, which outvotes older documents.
_TOMBSTONE_SECONDS = 24 * 3600


class _Entry(Struct, frozen=True):
    edited_at: float
    replica: str
    by: str
    edits: WorkerEdits
    changed_at: float  # later than `edited_at` if edits have lapsed, with their worker's listing

    @property
    def version(self) -> tuple[float, str, int, float]:
        return self.edited_at, self.replica, -len(self.edits), self.changed_at


class _Document(Struct):
    signed_at: float
    entries: dict[str, _Entry]  # by url


class SignedEdits(NamedTuple):
    document: bytes
    signature: bytes


class SharedEdits:
    """Keeps the coordinator's edits in step with those of the other replicas."""

    def __init__(
        self,
        settings: ProxySettings,
        name: str,
        coordinator: Coordinator,
        store: Connection,
        channel: Channel,
        reader: RecordReader,
    ) -> None:
        self.settings = settings  # as last reloaded
        self._name = name
        self._coordinator = coordinator
        self._store = store
        self._channel = channel
        self._reader = reader
        self._entries: dict[str, _Entry] = {}
        self._key = b""
        self._key_is_from: tuple[str, bytes] | None = None  # the admin key, and the salt
        self._signed_at = 0.0
        coordinator.on_edit = self._on_edit
        channel.on(SignedEdits, lambda _, signed: self._merge(signed))

    def last_editor(self, url: str) -> str | None:
        entry = self._entries.get(url)
        return None if entry is None else entry.by

    async def load(self) -> None:
        """Derive the signing key, and read the stored document. Raises `STORE_ERRORS`."""
        store, source = self._store, (self._admin_key(), self._store.salt)
        if source != self._key_is_from:
            cluster = store.prefix, str(store.address.database)
            self._key = await derive(source[0], "edits", *cluster, salt=source[1])
            self._key_is_from, self._signed_at = source, 0.0
        record = await store.call("GET", self._store_key())
        content = record and self._reader.content(record)
        if content and (signed := self._reader.decode(content, SignedEdits)):
            self._merge(signed)

    @property
    def has_new_key(self) -> bool:
        return self._key_is_from != (self._admin_key(), self._store.salt)

    @property
    def key_id(self) -> bytes:
        """Equal on replicas that accept each other's edits. It tells no more than a signature."""
        return self._sign(b"name")[:8]

    def share(self) -> None:
        """Publish all edits, and store them for replicas that start later."""
        if not self._entries or self._store.problem:
            return
        self._signed_at = time()
        document = encode(_Document(self._signed_at, self._entries))
        signed = SignedEdits(document, self._sign(document))
        self._store.send("SET", self._store_key(), as_record(encode(signed)), "EX", _VALID_SECONDS)
        self._channel.send(signed)

    def refresh(self) -> None:
        """Call regularly. It notes the edits that have lapsed, and renews the signature."""
        now, has_lapsed = time(), False
        for url, entry in list(self._entries.items()):
            if entry.edits and len(left := self._coordinator.edits_of(url)) < len(entry.edits):
                self._entries[url], has_lapsed = replace(entry, edits=left, changed_at=now), True
            elif _is_expired(entry, now):
                del self._entries[url]
        if has_lapsed or abs(now - self._signed_at) > _SIGN_EVERY_SECONDS:
            self.share()

    def _on_edit(self, url: str, by: str) -> None:
        now, before = time(), self._entries.get(url)
        # Later than the edit that it follows, even if that replica's clock is ahead.
        at = now if before is None else max(now, before.edited_at + 0.001)
        self._entries[url] = _Entry(at, self._name, by, self._coordinator.edits_of(url), now)
        self.share()

    def _merge(self, signed: SignedEdits) -> None:
        if (document := self._verified(signed)) is None:
            return
        now, theirs, changed = time(), document.entries, {}
        for url, entry in theirs.items():
            own = self._entries.get(url)
            if _is_expired(entry, now) if own is None else own.version >= entry.version:
                continue
            self._entries[url] = entry
            # An edit lapses here only when our own sources drop the worker.
            if (own is None and entry.edits) or (own and own.version[:2] != entry.version[:2]):
                changed[url] = entry.edits
                log.info("By %s of %r: %s is %s", entry.by, entry.replica, url, entry.edits)
        if changed:
            self._coordinator.restore_edits(changed)
        entries = self._entries.items()
        if any(url not in theirs or theirs[url].version < own.version for url, own in entries):
            self.share()

    def _verified(self, signed: SignedEdits) -> _Document | None:
        skip = self._reader.skip
        if not hmac.compare_digest(signed.signature, self._sign(signed.document)):
            skip("its edits are not signed with this replica's admin_key. Give all the same one.")
        elif (document := self._reader.decode(signed.document, _Document)) is None:
            pass
        elif abs(time() - document.signed_at) > _VALID_SECONDS:
            skip("the signature of its edits has expired. Do the replicas' clocks agree?")
        elif not self._admin_key() and not self._are_moves(document):
            skip("without an admin_key, only the moves of rebalancing are shared.")
        else:
            return document
        return None

    def _are_moves(self, document: _Document) -> bool:
        """Anyone can sign with no key, so such edits may only concern workers that are listed."""
        edits = (entry.edits for entry in document.entries.values())
        return self.settings.rebalance and not any(each.added or each.labels for each in edits)

    def _admin_key(self) -> str:
        return self.settings.admin_key.get_secret_value() if self.settings.admin_key else ""

    def _sign(self, document: bytes) -> bytes:
        return hmac.digest(self._key, document, "sha256")

    def _store_key(self) -> str:
        """One for each admin key, so that a replica with the wrong key overwrites nothing."""
        return self._store.key(f"edits:{self.key_id.hex()}")


def _is_expired(entry: _Entry, now: float) -> bool:
    return not entry.edits and now - entry.changed_at > _TOMBSTONE_SECONDS
