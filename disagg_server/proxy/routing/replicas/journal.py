"""The leases that this process has opened and closed, collected for its next message."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.replicas.messages import Closed, Opened, PackedPrompt, PluginFacts
from disagg_server.proxy.routing.replicas.packing import PromptPacker
from disagg_server.proxy.routing.request import conversation_key
from disagg_server.proxy.routing.worker import Worker


class WorkerName(NamedTuple):
    """How a worker appears in messages."""

    key: int
    with_prompts: bool  # its pool remembers them


class LeaseJournal:
    """The `Journal` of every pool of one process."""

    def __init__(self, packer: PromptPacker, changed: Callable[[], None]) -> None:
        """`changed` is called when there is something to `take`."""
        self.names: dict[Worker, WorkerName] = {}
        self._packer = packer
        self._changed = changed
        self._ids = count()
        self._unsent: dict[Lease, WorkerName] = {}
        self._sent: dict[Lease, Opened] = {}
        self._closed: list[Lease] = []

    def opened(self, lease: Lease) -> None:
        if not self._unsent:
            self._changed()
        self._unsent[lease] = self.names[lease.worker]

    def closed(self, lease: Lease) -> None:
        name = self._unsent.get(lease)
        if name is not None and not name.with_prompts:
            del self._unsent[lease]  # it leaves nothing behind, so nobody needs to know of it
            return
        if not self._closed:
            self._changed()
        self._closed.append(lease)

    def take_opened(self) -> tuple[list[PackedPrompt], list[Opened]]:
        unsent, self._unsent = self._unsent, {}
        prompts: list[PackedPrompt] = []
        places: dict[int, int] = {}  # a request's two legs share their prompt
        opened = []
        for lease, (worker, with_prompts) in unsent.items():
            request, place = lease.request, None
            if with_prompts and (prompt := request.prompt) is not None:
                place = places.setdefault(id(prompt), len(prompts))
                if place == len(prompts):
                    prompts.append(self._packer.pack(prompt))
            self._sent[lease] = one = Opened(
                next(self._ids),
                worker,
                request.size,
                request.tokens,
                lease.hit,
                place,
                None if request.conversation is None else conversation_key(request.conversation),
                request.prefills_locally,
            )
            opened.append(one)
        return prompts, opened

    def plugin_facts(self, since: int) -> PluginFacts:
        """Of the leases taken and not yet taken as closed, from the one with that id on."""
        facts = {}
        for lease, opened in reversed(self._sent.items()):
            if opened.id < since:
                break
            facts[opened.id] = lease.request.model, lease.request.headers
        return facts

    def take_closed(self) -> list[Closed]:
        """Call `take_opened` first."""
        closed, self._closed, forget = self._closed, [], self._sent.pop
        return [
            Closed(forget(one).id, one.finished, one.prompt_tokens, one.cached_tokens, one.timing)
            for one in closed
        ]

    def still_open(self) -> list[Opened]:
        return list(self._sent.values())
