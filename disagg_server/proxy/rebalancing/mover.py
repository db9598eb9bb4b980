"""Moves one worker with the admin API's edits: drain it, switch it, and check that it serves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import httpx

from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.dialects.base import Dialect
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.membership.messages import Action, Edit, Refresh, WorkerStatus
from disagg_server.proxy.membership.probes import as_object
from disagg_server.proxy.rebalancing.balance import sample_seconds
from disagg_server.proxy.rebalancing.plan import Move, other
from disagg_server.proxy.telemetry.record import CANCELLED, OK

log = logging.getLogger(__name__)

REBALANCING = "rebalancing"  # the author of its edits

_MAX_POLL_SECONDS = 0.25
_CHECK_SECONDS = 30.0  # for a moved worker to join, and then for its first legs to end
_SWITCH_TRIES = 4  # an engine that must be idle may be answering a health probe
_FAILED_LEGS = 3  # with none that worked, these show that a worker cannot serve its new role


class Traffic(NamedTuple):
    """The legs of all processes."""

    in_flight: Mapping[str, Mapping[str, int]]  # by role, then by url
    ended: Mapping[tuple[str, str, str], int]  # by role, url and outcome
    is_complete: bool = True  # if not, some replica did not answer


class _Failed(Exception):
    """The move cannot go on. The worker can serve in its old role."""


class _Broken(Exception):
    """The worker may be able to serve in neither role."""


class Mover:
    """Carries out the moves of every pool."""

    def __init__(
        self,
        config: Config,
        coordinator: Coordinator,
        http: httpx.AsyncClient,
        traffic: Callable[[], Awaitable[Traffic]],
    ) -> None:
        """`traffic` raises `ApiError` to call a move off."""
        self.set_aside: set[str] = set()  # the urls that it has left drained
        self._settings = config.proxy
        self._tick = sample_seconds(config)
        self._coordinator = coordinator
        self._http = http
        self._traffic = traffic

    async def move(self, move: Move, dialect: Dialect, is_missed: Callable[[], bool]) -> bool:
        """Returns whether it worked. If not, the worker has its old role or is set aside.

        The drain is called off if `is_missed` says that the old role cannot spare the worker.
        """
        url, new, old = move.url, move.role, other(move.role)
        log.info("Moving the %s worker %s to %s: %s", old, url, new, move.reason)
        try:
            try:
                await self._drain(url, old, is_missed)
                await self._switch(url, new, dialect)
                await self._check_serves(url, new)
            except _Failed as failure:
                log.warning("The worker %s goes back to %s: %s", url, old, failure)
                await self._undo(url, old, dialect)
                return False
        except (_Failed, _Broken) as failure:
            await self._set_aside(url, str(failure))
            return False
        except ApiError as error:
            log.info("The move of %s was dropped: %s", url, error.message)
            return False
        log.info("The worker %s now serves as %s", url, new)
        return True

    async def _drain(self, url: str, role: Role, is_missed: Callable[[], bool]) -> None:
        async def is_drained() -> bool:
            if self._status(url, role).state == "serving":
                raise ApiError(409, "The admin API has undone the drain.")
            if is_missed():
                raise _Failed(f"too few other {role} workers are left")
            traffic = await self._traffic()
            return traffic.is_complete and not traffic.in_flight.get(role, {}).get(url)

        await self._edit("drain", url, role)
        if not await self._within(timeout := self._settings.request_timeout, is_drained):
            raise _Failed(f"it still had requests after {timeout:g} s")

    async def _switch(self, url: str, role: Role, dialect: Dialect) -> None:
        """Tell a drained worker its role, if its engine needs telling, and list it in that role."""
        old = other(role)
        if await self._tell(url, role, dialect):
            await self._coordinator.execute(Refresh(url))
            if self._status(url, old).switched_to != role:
                try:  # it may have switched all the same, and only failed to say so
                    await self._tell(url, old, dialect)
                except _Failed as failure:
                    raise _Broken(f"its role is not known, and {failure}") from None
                raise _Failed("it accepted the switch, but does not report the new role")
        await self._edit("move", url, role)

    async def _tell(self, url: str, role: Role, dialect: Dialect) -> bool:
        """Returns False if its engine needs no telling."""
        workers = self._coordinator.snapshot.workers
        pools = {each.pool for each in workers if each.url == url}
        peers = [each.server_info for each in workers if each.pool in pools and each.role == role]
        if (request := dialect.role_switch(role, peers)) is None:
            return False
        for _ in range(_SWITCH_TRIES):
            refusal, is_unharmed = await self._ask(url + request.path, request.fields, dialect)
            if refusal is None:
                return True
            if not is_unharmed:
                raise _Broken(f"its switch to {role} failed: {refusal}")
            await asyncio.sleep(self._tick)
        raise _Failed(f"it refused to switch: {refusal}")

    async def _ask(
        self, url: str, body: Mapping[str, object], dialect: Dialect
    ) -> tuple[str | None, bool]:
        try:
            response = await self._http.post(url, json=body)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            return str(error) or type(error).__name__, True
        except httpx.HTTPError as error:
            return str(error) or type(error).__name__, False
        return dialect.switch_refusal(response.status_code, as_object(response.content))

    async def _check_serves(self, url: str, role: Role) -> None:
        """It must pass a new worker's probes, and then its first legs must not all fail."""

        async def has_joined() -> bool:
            return self._status(url, role).state != "joining"

        async def legs() -> tuple[int, int]:
            ended = (await self._traffic()).ended
            own = {key[2]: count for key, count in ended.items() if key[:2] == (role, url)}
            worked = own.get(OK, 0)
            return worked, sum(own.values()) - worked - own.get(CANCELLED, 0)

        async def is_clear() -> bool:
            now = await legs()
            return now[0] > before[0] or now[1] - before[1] >= _FAILED_LEGS

        before = await legs()
        if not await self._within(_CHECK_SECONDS, has_joined):
            raise _Failed(f"it did not join as {role}: {self._status(url, role).problem}")
        await self._within(_CHECK_SECONDS, is_clear)
        worked, failed = await legs()
        if worked == before[0] and failed > before[1]:
            raise _Failed(f"it failed all its requests as {role}")

    async def _undo(self, url: str, role: Role, dialect: Dialect) -> None:
        if any((each.url, each.role) == (url, role) for each in self._coordinator.snapshot.workers):
            await self._edit("add", url, role)
        else:
            await self._drain(url, other(role), lambda: False)
            await self._switch(url, role, dialect)

    async def _set_aside(self, url: str, why: str) -> None:
        """It is drained again, under another author, so that no later leader undoes that."""
        self.set_aside.add(url)
        with suppress(ApiError):  # it has left
            await self._coordinator.execute(Edit("drain", url, None), by="a failed move")
        log.error(
            "The worker %s stays drained, and no more of its pool are moved: %s. Restart it, and "
            "add it with the admin API, or take it off the list",
            url,
            why,
        )

    async def _edit(self, action: Action, url: str, role: Role) -> None:
        await self._coordinator.execute(Edit(action, url, role), by=REBALANCING)

    def _status(self, url: str, role: Role) -> WorkerStatus:
        for each in self._coordinator.snapshot.workers:
            if (each.url, each.role) == (url, role):
                return each
        raise ApiError(404, f"There is no {role} worker {url}.")

    async def _within(self, seconds: float, condition: Callable[[], Awaitable[bool]]) -> bool:
        deadline = monotonic() + seconds
        while not await condition():
            if monotonic() >= deadline:
                return False
            await asyncio.sleep(min(self._tick, _MAX_POLL_SECONDS))
        return True
