"""Authenticates hand-offs between workers that have no `internal_request_auth_key`.

A hand-off names an address to pull from, so a forged one could make a worker connect anywhere. With
a key, the proxy signs each hand-off. Without one, a cluster is one user's workers on one machine:
each signs its own address with a secret from that user's files, and pulls only from signed
addresses.
"""

import hmac
import logging
import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)


class HandoffSigner:
    """Appends an HMAC to this worker's KV transfer endpoint, and verifies those of others."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    @classmethod
    def of_this_user(cls, environ: Mapping[str, str]) -> "HandoffSigner":
        try:
            state = Path(environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
            return cls(_shared_secret(state / "disagg-server" / "worker-secret"))
        except (OSError, RuntimeError) as error:  # the latter if there is no home folder
            log.warning(
                "No other worker will share KV cache with this one, which cannot keep their secret "
                "(%s). Set internal_request_auth_key, or XDG_STATE_HOME to a folder it may write.",
                error,
            )
            return cls(secrets.token_bytes(32))

    def put_on(self, endpoint: str) -> str:
        return f"{endpoint}/{hmac.digest(self._secret, endpoint.encode(), 'sha256')[:16].hex()}"

    def is_on(self, sealed: str) -> bool:
        expected = self.put_on(sealed.rpartition("/")[0])
        return hmac.compare_digest(expected.encode(), sealed.encode())


def _shared_secret(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Write a temporary file and link it into place. If workers start together, one wins and
        # none reads a partial file.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(secrets.token_hex(32).encode())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    if not (secret := path.read_bytes()):
        raise OSError(f"{path} is empty")
    return secret
