"""Which routes each key may use."""

from collections.abc import Iterable, Set

from starlette.routing import Route
from starlette.types import Scope

from disagg_server.common.net.docs_page import DOCS_PATHS
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.tenants.keys import Caller, Keyring, RawHeaders
from disagg_server.proxy.tenants.rules import Rules

OPEN_PATHS = frozenset({"/health", "/live"})
CALLER = "disagg_server.caller"  # in a request's scope, if the proxy has keys

_FOR_EVERY_KEY = DOCS_PATHS | {"/version"}


class Access:
    """Checks a request's key against its route. It reads no body."""

    def __init__(
        self,
        keyring: Keyring,
        refusals: Refusals,
        exempt: Set[str],
        operator_routes: Iterable[Route],
    ) -> None:
        self._keyring = keyring
        self._refusals = refusals
        self._exempt = exempt
        # The router's own patterns, so that no other spelling of a path gets past us to its route.
        self._operator_patterns = [route.path_regex for route in operator_routes]

    def check(self, scope: Scope, path: str, *, is_completion: bool) -> None:
        """Puts the `Caller` in the scope. Raises a 401 or a 403."""
        if path in self._exempt:
            return
        caller = scope[CALLER] = self._keyring.identify(scope["headers"])
        if path in _FOR_EVERY_KEY:
            return
        if is_completion or not any(each.match(path) for each in self._operator_patterns):
            if not caller.may_infer:
                raise self._refusals.refuse("forbidden", "This key reads only metrics and status.")
        elif not caller.may_monitor:
            if not self._keyring.needs_key:
                raise self._refusals.wrong_key("monitor")
            raise self._refusals.refuse("forbidden", "A tenant's key cannot read this page.")


def plugin_headers(scope: Scope) -> RawHeaders:
    """The request's headers, in which a tenant has its own name whatever it claims."""
    caller: Caller | None = scope.get(CALLER)
    headers: RawHeaders = scope["headers"]
    if caller is None or caller.header is None:
        return headers
    return [*(each for each in headers if each[0] != caller.header[0]), caller.header]


def rules_of(scope: Scope) -> Rules | None:
    """None unless the request is a tenant's."""
    caller: Caller | None = scope.get(CALLER)
    return None if caller is None else caller.rules
