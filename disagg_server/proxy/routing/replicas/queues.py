"""A `PrefillQueue` in messages: the prompts that it holds, and the speed that it has learnt."""

from collections.abc import Mapping

from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PeerPrompt, PrefillQueue
from disagg_server.proxy.routing.replicas.journal import WorkerName
from disagg_server.proxy.routing.replicas.messages import Held, Learnt, Queue
from disagg_server.proxy.routing.worker import Worker


def describe(key: int, queue: PrefillQueue, names: Mapping[Worker, WorkerName]) -> Queue:
    held = [
        Held(
            priority, rank, work, {names[w].key: each for w, each in bonuses.items() if w in names}
        )
        for priority, rank, work, bonuses in queue.held()
    ]
    speed, concurrency = queue.backlog.speed, queue.backlog.concurrency
    return Queue(key, held, Learnt(speed.samples, speed.figures, concurrency))


def apply(
    theirs: Queue, queue: PrefillQueue, peer: object, workers: Mapping[int, tuple[Pool, Worker]]
) -> None:
    queue.backlog.adopt(theirs.learnt.samples, theirs.learnt.speed, theirs.learnt.concurrency)
    held = [
        PeerPrompt(
            each.priority,
            each.rank,
            each.work,
            {workers[key][1]: bonus for key, bonus in each.bonuses.items() if key in workers},
        )
        for each in theirs.held
    ]
    queue.set_peer_prompts(peer, held)
