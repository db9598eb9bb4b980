"""The workers that the proxy should have, by its config, discovery and the admin API. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from itertools import chain

from disagg_server.common.config.models import Config, MinimalInstances
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.labels import NO_LABELS, Labels
from disagg_server.common.core.roles import ROLES, Role
from disagg_server.common.registry.members import Member, Source
from disagg_server.proxy.membership.messages import Edit, WorkerEdits

WorkerKey = tuple[str, Role]  # one url may serve in both roles

# A healthy replacement passes its first probe well within this time.
_REPLACEMENT_SECONDS = 5.0


def minimal_workers(config: Config) -> dict[Role, int]:
    """How many usable workers each role needs for the proxy to be ready."""
    least = config.disagg_cluster.minimal_instances if config.disagg_cluster else MinimalInstances()
    context = 0 if config.gen_only or config.aggregated else least.context_servers
    return {"context": context, "generation": least.generation_servers}


@dataclass
class Retirement:
    """Why a worker that is no longer listed still serves: others have yet to join in its place."""

    since: float
    by_reload: bool  # otherwise a discovery source has dropped it
    added: set[WorkerKey] = field(default_factory=set)  # workers that reloads added, still joining
    waits_for: set[WorkerKey] = field(default_factory=set)
    overdue: bool = False  # its replacements have had their time to join


class DesiredWorkers:
    """Merges the config's lists, the discovery sources and the admin API's edits into one list."""

    def __init__(self, config: Config) -> None:
        self.retiring: dict[WorkerKey, Retirement] = {}
        self._minimal = minimal_workers(config)
        self._desired: set[WorkerKey] = set()  # as of the last `update`
        self.static: list[Member] = []
        self.draining: set[WorkerKey] = set()
        self.labels: dict[str, Labels] = {}  # by url, as of the last `update`
        self._edited_labels: dict[str, Labels] = {}
        self._discovered: dict[Source, frozenset[Member]] = {}
        self._added: dict[WorkerKey, None] = {}
        self._moved: dict[WorkerKey, None] = {}  # by new role; listed under the old one
        self._removed: set[WorkerKey] = set()
        # The urls with another replica's edits that no source has listed here yet. Until one does,
        # those edits do not lapse.
        self._unseen: set[str] = set()
        self.load(config)

    def load(self, config: Config) -> None:
        """Take the config's lists. Their order is kept, because round robin follows it."""
        roles: tuple[Role, ...] = ("generation",) if config.gen_only else ROLES
        self.static = [
            Member(url, role, labels=getattr(config, role).labels.get(url, NO_LABELS))
            for role in roles
            for url in getattr(config, role).urls
        ]

    def report(self, source: Source, members: frozenset[Member]) -> None:
        self._discovered[source] = members

    def update(
        self, joined: Set[WorkerKey], now: float, reloaded: bool = False
    ) -> dict[WorkerKey, set[str]]:
        """Return the desired workers, each with the ids under which it is registered.

        A worker that is no longer listed stays desired while its replacements are joining, so
        that a change of workers never leaves a role empty.
        """
        listed, serving = self._listed(), joined - self.draining
        self._update_labels({url for url, _ in listed})
        for key in self._desired - listed.keys():
            self.retiring.setdefault(key, Retirement(now, by_reload=reloaded))
        for role in ROLES:
            peers = {key for key in listed if key[1] == role}
            joining, too_few = peers - joined, len(peers & serving) < self._minimal[role]
            for key, old in [item for item in self.retiring.items() if item[0][1] == role]:
                if reloaded and old.by_reload:
                    old.added |= self._replacements(key, listed.keys() - self._desired)
                old.added &= listed.keys() - joined
                old.waits_for = joining | old.added if too_few else old.added
                old.overdue = now - old.since >= _REPLACEMENT_SECONDS
                # A worker that discovery drops is probably stopping, and its address may be reused.
                expired = old.overdue and not old.by_reload
                if expired or not old.waits_for or key in listed or key not in serving:
                    del self.retiring[key]
        desired = listed | {key: set[str]() for key in self.retiring}
        self._desired = set(desired)
        self.draining = {k for k in self.draining if k in desired or k[0] in self._unseen}
        self.labels = {url: self.labels[url] for url, _ in desired}
        return desired

    def is_withdrawn(self, key: WorkerKey) -> bool:
        """For a worker that has just left: whether an operator took it out, and not discovery."""
        return key in self._removed or not self._discovered

    def _replacements(self, old: WorkerKey, new: Set[WorkerKey]) -> set[WorkerKey]:
        """The new workers of its role, and those of another revision, which needs both roles."""
        revision = self.labels[old[0]].revision
        return {key for key in new if key[1] == old[1] or self.labels[key[0]].revision != revision}

    def _members(self) -> Iterator[Member]:
        replaced = any(source.replaces_static for source in self._discovered)
        return chain(() if replaced else self.static, *map(sorted, self._discovered.values()))

    def _update_labels(self, urls: Set[str]) -> None:
        """A worker that is no longer listed keeps its labels until it has left."""
        edited = self._edited_labels = {
            u: its for u, its in self._edited_labels.items() if u in urls or u in self._unseen
        }
        given = {each.url: each.labels for each in self._members() if each.labels != NO_LABELS}
        self.labels |= {url: edited.get(url) or given.get(url, NO_LABELS) for url in urls}

    def _listed(self) -> dict[WorkerKey, set[str]]:
        """The configured and discovered workers, with the admin API's edits applied.

        A removal or a move is forgotten once no source lists its worker.
        """
        listed: defaultdict[WorkerKey, set[str]] = defaultdict(set)
        for member in self._members():
            listed[member.url, member.role].update(filter(None, [member.id]))
        self._unseen.difference_update(url for url, _ in listed)
        self._removed = {key for key in self._removed if key in listed or key[0] in self._unseen}
        desired = {key: ids for key, ids in listed.items() if key not in self._removed}
        for key in list(self._moved):
            if id_sets := [listed[key[0], role] for role in ROLES if (key[0], role) in listed]:
                desired[key] = set().union(*id_sets)
            elif key[0] not in self._unseen:
                del self._moved[key]
        for key in self._added:
            desired.setdefault(key, set())
        return desired

    def edit(self, edit: Edit) -> None:
        """Apply an admin API command. On an `ApiError`, nothing has changed."""
        if edit.action == "add":
            assert edit.role is not None
            self._add((edit.url, edit.role), self._added)
            if edit.labels is not None:
                self._edited_labels[edit.url] = edit.labels
            return
        keys = [key for key in self._listed() | self.retiring if key[0] == edit.url]
        if edit.action != "move" and edit.role is not None:
            keys = [key for key in keys if key[1] == edit.role]
        if not keys:
            role = "" if edit.action == "move" or edit.role is None else f"{edit.role} "
            raise ApiError(404, f"There is no {role}worker {edit.url}.", param="url")
        if edit.action == "drain":
            self.draining.update(keys)
            return
        self._unseen.discard(edit.url)
        added = any(key in self._added for key in keys)
        for key in keys:
            self._added.pop(key, None)
            self._moved.pop(key, None)
            self._removed.add(key)
            self._drop(key)
        if edit.action == "move":
            assert edit.role is not None
            self._add((edit.url, edit.role), self._added if added else self._moved)

    def edits_of(self, url: str) -> WorkerEdits:
        kinds = (self._added, self._moved, self._removed, self.draining)
        added, moved, removed, draining = (
            frozenset(role for role in ROLES if (url, role) in keys) for keys in kinds
        )
        return WorkerEdits(added, moved, removed, draining, self._edited_labels.get(url))

    def restore(self, by_url: Mapping[str, WorkerEdits]) -> None:
        """Replace these workers' edits with those that another replica has."""
        before = self._listed()

        def replaced(keys: Iterable[WorkerKey], kind: str) -> dict[WorkerKey, None]:
            new = ((url, role) for url, edits in by_url.items() for role in getattr(edits, kind))
            return dict.fromkeys(chain((key for key in keys if key[0] not in by_url), sorted(new)))

        self._added, self._moved = replaced(self._added, "added"), replaced(self._moved, "moved")
        self._removed = set(replaced(self._removed, "removed"))
        self.draining = set(replaced(self.draining, "draining"))
        for url, edits in by_url.items():
            self._edited_labels.pop(url, None)
            if edits.labels is not None:
                self._edited_labels[url] = edits.labels
        self._unseen = (self._unseen - by_url.keys()) | {url for url in by_url if by_url[url]}
        for key in before.keys() - self._listed().keys():
            self._drop(key)

    def _drop(self, key: WorkerKey) -> None:
        """The operator named this worker, so it does not wait for a replacement."""
        self._desired.discard(key)
        self.retiring.pop(key, None)

    def _add(self, key: WorkerKey, edits: dict[WorkerKey, None]) -> None:
        self._removed.discard(key)
        self.draining.discard(key)
        # Adding a listed worker only undoes its removal: it still leaves when its source drops it.
        if key not in self._listed():
            edits[key] = None
