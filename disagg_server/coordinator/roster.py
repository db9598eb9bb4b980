"""Which workers are wanted: the config's, those discovered, and an operator's edits. No I/O."""

from collections import defaultdict

from disagg_server.config.models import Config
from disagg_server.coordinator.messages import Edit
from disagg_server.core.errors import ApiError
from disagg_server.discovery.members import Member, Source
from disagg_server.routing.worker import ROLES, Role

Seat = tuple[str, Role]  # a url in a role


class Roster:
    def __init__(self, config: Config) -> None:
        self.static: list[Member] = []
        self.draining: set[Seat] = set()
        self._found: dict[Source, frozenset[Member]] = {}
        self._added: dict[Seat, None] = {}
        self._moved: dict[Seat, None] = {}  # new seats of workers that are listed in another
        self._removed: set[Seat] = set()
        self.load(config)

    def load(self, config: Config) -> None:
        """In the file's order, which round robin follows."""
        context = () if config.gen_only else config.context.urls
        self.static = [Member(url, "context") for url in context]
        self.static += [Member(url, "generation") for url in config.generation.urls]

    def report(self, source: Source, members: frozenset[Member]) -> None:
        self._found[source] = members

    def wanted(self) -> dict[Seat, set[str]]:
        """With the ids under which each is registered. An edit lasts while its worker is listed."""
        replaced = any(source.replaces_static for source in self._found)
        listed: defaultdict[Seat, set[str]] = defaultdict(set)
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
        self.draining &= wanted.keys()
        return wanted

    def edit(self, edit: Edit) -> None:
        """Raises `ApiError`, having changed nothing."""
        if edit.action == "add":
            assert edit.role is not None
            self._add((edit.url, edit.role), self._added)
            return
        seats = [seat for seat in self.wanted() if seat[0] == edit.url]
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
        if edit.action == "move":
            assert edit.role is not None
            self._add((edit.url, edit.role), self._added if added else self._moved)

    def _add(self, seat: Seat, edits: dict[Seat, None]) -> None:
        self._removed.discard(seat)
        self.draining.discard(seat)
        # One that is listed anyway is only being let back, and leaves when its listing does.
        if seat not in self.wanted():
            edits[seat] = None
