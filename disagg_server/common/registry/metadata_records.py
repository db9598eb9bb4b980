"""Workers' records for the older metadata server, in TensorRT-LLM's format."""

import hmac
import json
import logging
from datetime import UTC, datetime
from typing import Any

from pydantic import SecretStr

from disagg_server import __version__
from disagg_server.common.config.urls import normalise_url
from disagg_server.common.core.labels import DEFAULT_REVISION
from disagg_server.common.core.roles import parse_role
from disagg_server.common.registry.members import Member
from disagg_server.common.registry.records import recorded_labels

log = logging.getLogger(__name__)

KEY_PREFIX = "trtllm/"


def write_metadata(key: str, member: Member, model: str, secret: SecretStr | None) -> str:
    record = {
        "model": model,
        "version": __version__,
        "timestamp": datetime.now(UTC).isoformat(),
        "server_role": member.role.upper(),
        "url": member.url,
    }
    if member.labels.revision != DEFAULT_REVISION:
        record["revision"] = member.labels.revision
    if secret is not None:
        record["signature"] = _signature(key, record, secret)
    return json.dumps(record)


def read_metadata(key: str, value: bytes, secret: SecretStr | None) -> Member | None:
    """None for another kind of server, and for a malformed or forged record, which is logged."""
    try:
        record = json.loads(value)
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        claimed = ascii(record.pop("signature", None))
        if secret and not hmac.compare_digest(claimed, ascii(_signature(key, record, secret))):
            raise ValueError("it is not signed with this record_auth_key")
        named = record.get("server_type") or record.get("server_role")
        if not isinstance(named, str):
            raise ValueError("it has no server_role")
        if role := parse_role(named):
            labels = recorded_labels(record.get("revision", DEFAULT_REVISION))
            return Member(_url(record), role, key, labels)
    except (ValueError, RecursionError) as error:
        log.warning("The record %r is ignored: %s", key[:200], error)
    return None


def _url(record: dict[str, Any]) -> str:
    try:
        return normalise_url(record.get("url"))
    except ValueError as error:
        raise ValueError(f"its url {error}") from None


def _signature(key: str, record: dict[str, Any], secret: SecretStr) -> str:
    message = json.dumps({"key": key, "value": record}, sort_keys=True, separators=(",", ":"))
    digest = hmac.digest(secret.get_secret_value().encode(), message.encode(), "sha256")
    return f"sha256={digest.hex()}"
