"""One other process, whose messages become leases on this process's pools."""

from collections.abc import Mapping

from disagg_server.proxy.routing.lease import Lease, Timing
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.replicas import queues
from disagg_server.proxy.routing.replicas.messages import Opened, PluginFacts, Update
from disagg_server.proxy.routing.replicas.packing import PromptPacker
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.worker import Worker


class Peer:
    """Mirrors a process's leases. One on a worker that is unknown here waits for its totals."""

    def __init__(
        self,
        replica: int,
        workers: Mapping[int, tuple[Pool, Worker]],
        queues: Mapping[int, PrefillQueue],
        packer: PromptPacker,
    ) -> None:
        self.replica = replica
        self.sequence = -1  # of its last message
        self.silent_ticks = 0
        self._workers = workers
        self._queues = queues
        self._packer = packer
        self._leases: dict[int, Lease] = {}
        self._told: set[PrefillQueue] = set()  # the queues that have had its held prompts

    def apply(self, update: Update, facts: PluginFacts | None) -> None:
        """`facts` is None for another replica's. Raises `ValueError` if a prompt is malformed."""
        self.sequence, self.silent_ticks = update.sequence, 0
        # New leases go first. An end may start a held prompt, which must see them.
        prompts: dict[int | None, Prompt] = {}
        for opened in update.opened:
            place = opened.prompt
            if place is not None and place not in prompts and place < len(update.prompts):
                prompts[place] = self._packer.unpack(update.prompts[place], opened.tokens)
            self._open(opened, prompts.get(place), facts)
        told = set()
        for theirs in update.queues:
            if (queue := self._queues.get(theirs.pool)) is not None:
                queues.apply(theirs, queue, self, self._workers)
                told.add(queue)
        if update.totals is not None:
            self._withdraw_from(self._told - told)
        self._told |= told
        for closed in update.closed:
            if (lease := self._leases.pop(closed.id, None)) is not None:
                lease.timing = closed.timing and Timing(*closed.timing)
                if closed.finished:
                    lease.finish(closed.prompt_tokens, closed.cached_tokens)
                else:
                    lease.release()
        if update.totals is not None:
            listed = {opened.id: opened for opened in update.totals.leases}
            for id in sorted(listed.keys() - self._leases.keys()):
                self._open(listed[id], None, facts)
            for id in sorted(self._leases.keys() - listed.keys()):
                self._leases.pop(id).finish()  # as nearly all leases do

    def release_all(self) -> None:
        self._withdraw_from(set(self._told))
        while self._leases:
            self._leases.popitem()[1].release()

    def _withdraw_from(self, stale: set[PrefillQueue]) -> None:
        self._told -= stale
        for queue in stale:
            queue.set_peer_prompts(self, ())

    def _open(self, opened: Opened, prompt: Prompt | None, facts: PluginFacts | None) -> None:
        found = self._workers.get(opened.worker)
        if found is None or opened.id in self._leases:
            return
        request = RoutingRequest(
            opened.size,
            prompt or Prompt((), opened.tokens),
            opened.conversation,
            prefills_locally=opened.prefills_locally,
            remote=facts is None,
        )
        if facts:
            request.model, request.headers = facts.get(opened.id, (None, None))
        self._leases[opened.id] = found[0].mirror(found[1], request, opened.hit)
