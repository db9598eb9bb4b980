"""Which key is whose."""

from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct
from pydantic import SecretStr

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.tenant import NO_TENANT, Tenant
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.telemetry.record import RequestRecord
from disagg_server.proxy.tenants.rules import Rules

RawHeaders = Sequence[tuple[bytes, bytes]]


class Caller(Struct, frozen=True, gc=False):
    """What a request's key allows."""

    may_infer: bool
    may_monitor: bool  # which is to read the operators' pages
    owner: str | None = None  # of its stored responses. None: whoever sends the same key
    tenant: Tenant = NO_TENANT
    priority: int | None = None  # for the engines, if the body has none
    rules: Rules | None = None  # every tenant has them
    header: tuple[bytes, bytes] | None = None  # the `tenant_header` that names it

    def mark(self, record: RequestRecord) -> None:
        record.tenant, record.priority = self.tenant, self.priority
        if self.rules is not None:
            record.answers = []


_ANONYMOUS = Caller(may_infer=True, may_monitor=False)
_MONITOR = Caller(may_infer=False, may_monitor=True)
_GATEWAY = Caller(may_infer=False, may_monitor=False)  # until it has named a tenant


class Keyring:
    """The keys of the config, as last reloaded.

    A dict compares two keys only if their SipHashes are equal, so the time that a lookup takes
    does not show how much of a guess was right.
    """

    def __init__(self, settings: ProxySettings, refusals: Refusals) -> None:
        self._refusals = refusals
        self.configure(settings)

    def configure(self, settings: ProxySettings) -> None:
        self.needs_key = settings.needs_key
        self.is_empty = not (settings.needs_key or settings.monitor_key)
        self._admin = {_as_sent(settings.admin_key)} if settings.admin_key else set()
        self._tenant_header = settings.tenant_header.encode()
        self._by_name: dict[bytes, Caller] = {}
        self._by_key: dict[bytes, Caller] = {}
        for name, each in settings.tenants.items():
            tenant = Tenant(name, each.priority, each.weight)
            caller = Caller(
                may_infer=True,
                may_monitor=False,
                owner=f"tenant:{name}",
                tenant=tenant,
                priority=each.priority,
                rules=Rules(each),
                header=(self._tenant_header, name.encode()),
            )
            self._by_name[name.encode()] = caller
            self._by_key |= dict.fromkeys(map(_as_sent, each.api_keys), caller)
        # SGLang puts a request without a priority behind even the lowest tenant's.
        priority = NO_TENANT.priority if settings.tenants else None
        for sent in map(_as_sent, settings.api_keys):
            self._by_key[sent] = Caller(
                may_infer=True, may_monitor=True, owner=_owner(sent), priority=priority
            )
        for key, caller in ((settings.monitor_key, _MONITOR), (settings.gateway_key, _GATEWAY)):
            if key is not None:
                self._by_key[_as_sent(key)] = caller

    def identify(self, headers: RawHeaders) -> Caller:
        """Raises a 401, or a 403 if a gateway names no tenant."""
        bearer, other = _sent_keys(headers)
        if (caller := self._by_key.get(bearer) or self._by_key.get(other)) is not None:
            return self._named_tenant(headers) if caller is _GATEWAY else caller
        if self.needs_key:
            raise self._refusals.wrong_key("API")
        return _ANONYMOUS

    def check_admin(self, headers: RawHeaders) -> None:
        if self._admin.isdisjoint(_sent_keys(headers)):
            raise self._refusals.wrong_key("admin")

    def _named_tenant(self, headers: RawHeaders) -> Caller:
        # With two, the gateway has added its header to the client's, and we cannot tell which.
        names = [value for name, value in headers if name == self._tenant_header]
        if len(names) == 1 and (caller := self._by_name.get(names[0])):
            return caller
        header = self._tenant_header.decode()
        message = f"A gateway's request needs one `{header}` header, with the name of a tenant."
        raise self._refusals.refuse("forbidden", message)


def owner_of(caller: Caller | None, headers: RawHeaders) -> str:
    """Names a client without revealing its key. Where none is required, any key does."""
    if caller is not None and caller.owner is not None:
        return caller.owner
    bearer, other = _sent_keys(headers)
    return _owner(bearer or other)


def _owner(key: bytes) -> str:
    return sha256(b"owner:" + key).hexdigest()


def _as_sent(key: SecretStr) -> bytes:
    return key.get_secret_value().encode()


def _sent_keys(headers: RawHeaders) -> tuple[bytes, bytes]:
    """The first bearer key, and the first `x-api-key`, which Anthropic's SDKs send. Or empty."""
    bearer = other = b""
    for name, value in reversed(headers):
        if name == b"authorization":
            bearer = value[7:].strip() if value[:7].lower() == b"bearer " else b""
        elif name == b"x-api-key":
            other = value.strip()
    return bearer, other
