"""Workers' records in a `disagg_cluster` registry, in TensorRT-LLM's format."""

import json
import logging
from collections.abc import Mapping

import msgspec

from disagg_server.common.config.urls import join_url, normalise_host, normalise_url
from disagg_server.common.core.address import Address
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.common.core.roles import ROLES, Role, parse_role
from disagg_server.common.registry.members import Member

log = logging.getLogger(__name__)


class _Record(msgspec.Struct):
    worker_id: str
    host: str
    port: int
    role: int | str  # a name, or its place in ROLES. Higher numbers are other kinds of server


def key_prefix(cluster_name: str) -> str:
    return f"/trtllm-disagg/{cluster_name}/workers/"


def as_record(member: Member) -> dict[str, object]:
    address = Address.parse(member.url)
    record = _Record(member.id, address.host, address.port, ROLES.index(member.role))
    return msgspec.structs.asdict(record)


def write_record(member: Member) -> str:
    return json.dumps(as_record(member))


def read_record(key: str, value: str | bytes) -> Member | None:
    """None for another kind of server, and for a malformed record, which is logged."""
    try:
        record = msgspec.json.decode(value, type=_Record, strict=False)
        url = normalise_url(join_url("http", normalise_host(record.host), record.port))
        role = _role(str(record.role))
    except (*BAD_JSON, ValueError) as error:
        log.warning("The record %r is not a worker's, and is ignored: %s", key[:200], error)
        return None
    return Member(url, role, record.worker_id) if role else None


def _role(name: str) -> Role | None:
    if name.isdecimal():
        return ROLES[int(name)] if int(name) < len(ROLES) else None
    if role := parse_role(name):
        return role
    raise ValueError(f"its role {name[:40]!r} is not 0, 1, context, prefill, generation or decode")


def members_of(records: Mapping[str, Member | None]) -> frozenset[Member]:
    return frozenset(filter(None, records.values()))
