"""Which workers are wanted: the config's, those discovered, and an operator's edits. No I/O."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field

from disagg_server.common.config.models import Config, MinimalInstances
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.common.registry.members import Member, Source
from disagg_server.proxy.membership.messages import Edit

WorkerKey = tuple[str, Role]  # a url in a role

# A healthy replacement passes its first probe well within this time.
_REPLACEMENT_SECONDS = 5.0


def minimal_workers(config: Config) -> dict[Role, int]:
    """How many usable workers each role needs for the proxy to be ready."""
    least = config.disagg_cluster.minimal_instances if config.disagg_cluster else MinimalInstances()
    context = 0 if config.gen_only else least.context_servers
    return {"context": context, "generation": least.generation_servers}


@dataclass
class Retirement:
    """Why a worker that is no longer listed still serves: others have yet to join in its place."""

    since: float
    by_reload: bool  # otherwise a discovery source has dropped it
    added: set[WorkerKey] = field(default_factory=set)  # to its role by reloads, and still joining
    waits_for: set[WorkerKey] = field(default_factory=set)
    overdue: bool = False


class DesiredWorkers:
    """Merges the config's lists, the discovery sources and the admin API's edits into one list."""

    def __init__(self, config: Config) -> None:
        self.retiring: dict[WorkerKey, Retirement] = {}
        self._minimal = minimal_workers(config)
        self._wanted: set[WorkerKey] = set()  # as of the last `update`
        self.static: list[Member] = []
        self.draining: set[WorkerKey] = set()
        self._found: dict[Source, frozenset[Member]] = {}
        self._added: dict[WorkerKey, None] = {}
        self._moved: dict[WorkerKey, None] = {}  # new seats of workers that are listed in another
        self._removed: set[WorkerKey] = set()
        self.load(config)

    def load(self, config: Config) -> None:
        """In the file's order, which round robin follows."""
        context = () if config.gen_only else config.context.urls
        self.static = [Member(url, "context") for url in context]
        self.static += [Member(url, "generation") for url in config.generation.urls]

    def report(self, source: Source, members: frozenset[Member]) -> None:
        self._found[source] = members

    def update(
        self, joined: Set[WorkerKey], now: float, reloaded: bool = False
    ) -> dict[WorkerKey, set[str]]:
        """The workers that are wanted now, with the ids under which each is registered."""
        listed, serving = self._listed(), joined - self.draining
        for seat in self._wanted - listed.keys():
            self.retiring.setdefault(seat, Retirement(now, by_reload=reloaded))
        for role in ROLES:
            peers = {seat for seat in listed if seat[1] == role}
            joining, too_few = peers - joined, len(peers & serving) < self._minimal[role]
            for seat, old in [item for item in self.retiring.items() if item[0][1] == role]:
                if reloaded and old.by_reload:
                    old.added |= peers - self._wanted
                old.added &= joining
                old.waits_for = joining if too_few else old.added
                old.overdue = now - old.since >= _REPLACEMENT_SECONDS
                # A worker that discovery drops is probably stopping, and its address may be reused.
                expired = old.overdue and not old.by_reload
                if expired or not old.waits_for or seat in listed or seat not in serving:
                    del self.retiring[seat]
        wanted = listed | {seat: set[str]() for seat in self.retiring}
        self._wanted = set(wanted)
        self.draining &= self._wanted
        return wanted

    def _listed(self) -> dict[WorkerKey, set[str]]:
        """With the admin API's edits, each of which lasts while its worker is listed."""
        replaced = any(source.replaces_static for source in self._found)
        listed: defaultdict[WorkerKey, set[str]] = defaultdict(set)
        for members in (() if replaced else self.static, *map(sorted, self._found.values())):
            for url, role, id in members:
                listed[url, role].update(filter(None, [id]))
        self._removed &= listed.keys()
        wanted = {seat: ids for seat, ids in listed.items() if seat not in self._removed}
        for seat in list(self._moved):
            if listings := [listed[seat[0], role] for role in ROLES if (seat[0], role) in listed]:
                wanted[seat] = set().union(*listings)
            else:
                del self._moved[seat]
        for seat in self._added:
            wanted.setdefault(seat, set())
        return wanted

    def edit(self, edit: Edit) -> None:
        """Raises `ApiError`, having changed nothing."""
        if edit.action == "add":
            assert edit.role is not None
            self._add((edit.url, edit.role), self._added)
            return
        seats = [seat for seat in self._listed() | self.retiring if seat[0] == edit.url]
        if edit.action != "move" and edit.role is not None:
            seats = [seat for seat in seats if seat[1] == edit.role]
        if not seats:
            role = "" if edit.action == "move" or edit.role is None else f"{edit.role} "
            raise ApiError(404, f"There is no {role}worker {edit.url}.", param="url")
        if edit.action == "drain":
            self.draining.update(seats)
            return
        added = any(seat in self._added for seat in seats)
        for seat in seats:
            self._added.pop(seat, None)
            self._moved.pop(seat, None)
            self._removed.add(seat)
            # The operator named this worker, so it does not wait for a replacement.
            self._wanted.discard(seat)
            self.retiring.pop(seat, None)
        if edit.action == "move":
            assert edit.role is not None
            self._add((edit.url, edit.role), self._added if added else self._moved)

    def _add(self, seat: WorkerKey, edits: dict[WorkerKey, None]) -> None:
        self._removed.discard(seat)
        self.draining.discard(seat)
        # One that is listed anyway is only being let back, and leaves when its listing does.
        if seat not in self._listed():
            edits[seat] = None
