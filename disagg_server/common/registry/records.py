"""Workers' records in a `disagg_cluster` registry, in TensorRT-LLM's format."""

import json
import logging
from collections.abc import Mapping

import msgspec

from disagg_server.common.config.urls import join_url, normalise_host, normalise_url
from disagg_server.common.core.address import Address
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.common.core.labels import DEFAULT_REVISION, Labels, revision_name
from disagg_server.common.core.roles import ROLES, Role, parse_role
from disagg_server.common.registry.members import Member

log = logging.getLogger(__name__)


class _Record(msgspec.Struct, omit_defaults=True):
    worker_id: str
    host: str
    port: int
    role: int | str  # a name, or its place in ROLES. Higher numbers are other kinds of server
    revision: str | int = DEFAULT_REVISION  # our addition, which is written only if it is set


def key_prefix(cluster_name: str) -> str:
    return f"/trtllm-disagg/{cluster_name}/workers/"


def as_record(member: Member) -> dict[str, object]:
    address = Address.parse(member.url)
    role, revision = ROLES.index(member.role), member.labels.revision
    return dict(msgspec.to_builtins(_Record(member.id, address.host, address.port, role, revision)))


def write_record(member: Member) -> str:
    return json.dumps(as_record(member))


def read_record(key: str, value: str | bytes) -> Member | None:
    """None for another kind of server, and for a malformed record, which is logged."""
    try:
        record = msgspec.json.decode(value, type=_Record, strict=False)
        url = normalise_url(join_url("http", normalise_host(record.host), record.port))
        role, labels = _role(str(record.role)), recorded_labels(record.revision)
    except (*BAD_JSON, ValueError) as error:
        log.warning("The record %r is not a worker's, and is ignored: %s", key[:200], error)
        return None
    return Member(url, role, record.worker_id, labels) if role else None


def recorded_labels(revision: object) -> Labels:
    try:
        return Labels(revision_name(revision))
    except ValueError as error:
        raise ValueError(f"its revision {error}") from None


def _role(name: str) -> Role | None:
    if name.isdecimal():
        return ROLES[int(name)] if int(name) < len(ROLES) else None
    if role := parse_role(name):
        return role
    raise ValueError(f"its role {name[:40]!r} is not 0, 1, context, prefill, generation or decode")


def members_of(records: Mapping[str, Member | None]) -> frozenset[Member]:
    return frozenset(filter(None, records.values()))
