"""Loads the filters and scorers that a config names, and contains their failures."""

import inspect
import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from time import monotonic
from types import MappingProxyType
from typing import Any

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.routers import PluginSpec, Router, installed_plugins
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing.interfaces import RequestView, WorkerView
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 60
_RETRY_AFTER = ((b"retry-after", b"1"),)
_HOOKS = ("on_assigned", "on_released")
_is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch


class Plugin(PoolObserver):
    """One instance of a user's class, called with read-only views of the request and workers."""

    def __init__(self, spec: PluginSpec, method: str) -> None:
        """`method` is the one that the class must have. Raises `ConfigError`."""
        self.name = spec.type
        self._weight = spec.weight
        self._instance = _construct(spec, method)
        self.headers = _header_names(self._instance)
        self.has_hooks = any(hasattr(self._instance, hook) for hook in _HOOKS)
        self._failures = 0
        self._logged_at = -math.inf

    def keep(self, request: RoutingRequest, workers: Sequence[Worker]) -> list[Worker]:
        """Raises a 503 if the filter fails or keeps nothing, since it may be an isolation rule."""
        role, views = workers[0].role, _worker_views(request, workers)
        try:
            returned = list(self._instance.keep(_request_view(request), views))
            ids = set(map(id, returned))
            kept = [worker for worker, view in zip(workers, views, strict=True) if id(view) in ids]
            if len(kept) < len(ids):
                raise TypeError("keep() returned something other than the workers it was given")
        except Exception:
            self._log_failure(logging.ERROR, "keep", "its request is refused")
            problem = f"A routing filter of the {role} workers failed; see the proxy's log."
            raise ApiError(503, problem, code="filter_failed", headers=_RETRY_AFTER) from None
        if not kept:
            problem = f"The routing filters allow no healthy {role} worker for this request."
            raise ApiError(503, problem, code="no_eligible_worker", headers=_RETRY_AFTER)
        return kept

    def add_costs(
        self, request: RoutingRequest, workers: Sequence[Worker], costs: list[float]
    ) -> list[float]:
        """If the scorer fails, `costs` is returned as it was."""
        try:
            own = list(
                self._instance.costs(_request_view(request), _worker_views(request, workers))
            )
            if len(own) != len(workers):
                raise ValueError(f"costs() returned {len(own)} costs for {len(workers)} workers")
            totals = [
                float(cost + self._weight * its) for cost, its in zip(costs, own, strict=True)
            ]
            if not all(map(math.isfinite, totals)):
                raise ValueError("costs() returned a number that is not finite")
        except Exception:
            self._log_failure(logging.WARNING, "costs", "is skipped")
            return costs
        return totals

    def on_assigned(self, lease: Lease) -> None:
        self._call_hook("on_assigned", lease)

    def on_released(self, lease: Lease) -> None:
        self._call_hook("on_released", lease)

    def _call_hook(self, name: str, lease: Lease) -> None:
        try:
            # Another replica does not tell us its requests' models and headers.
            if not lease.request.remote and (hook := getattr(self._instance, name, None)):
                hook(_request_view(lease.request), _worker_view(lease.worker, lease.hit))
        except Exception:
            self._log_failure(logging.WARNING, name, "the request goes on")

    def _log_failure(self, level: int, method: str, effect: str) -> None:
        self._failures += 1
        if (now := monotonic()) - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = now
            message = "%s failed in %s(), and %s (failure %d; at most one a minute is logged)"
            log.log(level, message, self.name, method, effect, self._failures, exc_info=True)


@dataclass(frozen=True, slots=True)
class Plugins:
    """The user's filters and scorers for one pool."""

    filters: Sequence[Plugin] = ()
    scorers: Sequence[Plugin] = ()

    @property
    def observers(self) -> list[Plugin]:
        return [each for each in (*self.filters, *self.scorers) if each.has_hooks]

    @property
    def headers(self) -> set[str]:
        return {name for each in (*self.filters, *self.scorers) for name in each.headers}

    def keep(self, request: RoutingRequest, workers: Sequence[Worker]) -> Sequence[Worker]:
        """Those of `workers` that every filter allows. Raises a 503 if there are none."""
        for each in self.filters:
            workers = each.keep(request, workers)
        return workers


NO_PLUGINS = Plugins()


def load_plugins(router: Router, role: Role) -> Plugins:
    """Import and construct each one. Raises a `ConfigError` that names the key and the cause."""

    def load(spec: PluginSpec, method: str) -> Plugin:
        try:
            return Plugin(spec, method)
        except ConfigError as error:
            raise ConfigError(f"{role}_servers.router: {spec.type} {error}") from None

    return Plugins(
        [load(spec, "keep") for spec in router.filters],
        [load(spec, "costs") for spec in router.all_scorers],
    )


def pick_headers(names: Collection[str], headers: Sequence[tuple[bytes, bytes]]) -> dict[str, str]:
    """The named ones of a request's ASGI headers.

    A repeated header is joined with commas, so that a client's copy of it cannot pass for the one
    that a gateway added.
    """
    picked = {}
    for name in names:
        wanted = name.lower().encode()
        if values := [value for key, value in headers if key == wanted]:
            picked[name] = b", ".join(values).decode(errors="backslashreplace")
    return picked


def _construct(spec: PluginSpec, method: str) -> Any:
    entry = installed_plugins().get(spec.type)
    try:
        cls = entry.load() if entry else resolve_name(spec.type)
    except ModuleNotFoundError as error:
        fix = "Install it, or add its folder to PYTHONPATH"
        raise ConfigError(f"cannot be imported: {error}. {fix}.") from None
    except Exception as error:
        raise ConfigError(f"cannot be imported: {type(error).__name__}: {error}.") from None
    if not inspect.isclass(cls):
        raise ConfigError("is not a class.")
    if not callable(getattr(cls, method, None)):
        kind, other, key = ("filter", "costs", "scorers")
        if method == "costs":
            kind, other, key = ("scorer", "keep", "filters")
        fix = f" It has {other}(), so list it under {key}." if hasattr(cls, other) else ""
        raise ConfigError(f"is not a {kind}: it has no {method}(request, workers).{fix}")
    try:
        instance = cls(**spec.args)
    except Exception as error:
        raise ConfigError(f"refuses its args: {type(error).__name__}: {error}.") from None
    for name in (method, *_HOOKS):
        if hasattr(instance, name):
            _check_method(getattr(instance, name), name)
    return instance


def _check_method(method: Any, name: str) -> None:
    if inspect.iscoroutinefunction(method):
        raise ConfigError(
            f"has an async {name}(), but routing cannot wait. Make it a plain method."
        )
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        second = "worker" if name in _HOOKS else "workers"
        raise ConfigError(f"must define {name} as {name}(self, request, {second}).") from None


def _header_names(instance: Any) -> Collection[str]:
    names = getattr(instance, "headers", ())
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Collection) or not all(
        isinstance(name, str) and _is_header_name(name) for name in names
    ):
        raise ConfigError('has `headers` that are not header names, such as ["x-tenant"].')
    return names


def _request_view(request: RoutingRequest) -> RequestView:
    headers: Mapping[str, str] = MappingProxyType(request.headers or {})
    tokens = request.parent_tokens or request.tokens
    return RequestView(model=request.model, headers=headers, prompt_tokens=tokens)


def _worker_views(request: RoutingRequest, workers: Sequence[Worker]) -> tuple[WorkerView, ...]:
    hit = request.hits().get
    return tuple(_worker_view(worker, hit(worker, 0)) for worker in workers)


def _worker_view(worker: Worker, hit: int) -> WorkerView:
    return WorkerView(
        url=worker.address.url,
        role=worker.role,
        rank=worker.rank,
        model=worker.model,
        requests_in_flight=worker.in_flight,
        bytes_in_flight=worker.bytes_in_flight,
        cached_tokens=hit,
    )
