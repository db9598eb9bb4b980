"""Whether the generation workers will have room for a request by the time its prefill ends."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.scheduling.batch_size import BatchSize
from disagg_server.proxy.scheduling.ticket import GenerationLeg, Ticket

_SMOOTHING = 0.05
_MIN_TIMED_TOKENS = 4
_NEARLY_FULL = 0.8


class DecodeRoom(PoolObserver):
    """Forecasts the pool's load, and compares it with its batch size and `proxy.itl_target`."""

    def __init__(self, router: Router, declared: float | None, itl_target: float | None) -> None:
        self._router = router
        self._pool = router.generation
        self._clock = router.clock
        self._itl_target = itl_target
        self.batch = BatchSize(declared, self._clock.time())
        self.itl_limit = inf  # the load of one worker at which its answers meet the target
        self._load = 0
        self._inbound = 0  # started, and with no generation leg yet
        self._starting: dict[Ticket, GenerationLeg] = {}  # streams with no output, oldest first
        self._ended: Counter[Worker] = Counter()
        self._decode_seconds = 0.0  # the mean time in a batch
        self._timed = 0
        self._lead_seconds = 0.0  # the mean time from a request's start to its generation leg
        self.preference = self._with_room

    def places(self, fill: float = 1) -> float:
        """How many requests the pool should run at once. `fill` scales the batch size."""
        size = min(self.batch.at(self._clock.time()) * fill, self.itl_limit)
        return max(size, 1) * len(self._pool.usable) if self._pool.usable else inf

    def excess(self, fill: float = 1) -> float:
        """By how many requests one more would exceed the `places`."""
        now = self._clock.time()
        self._check_oldest(now)
        if (places := self.places(fill)) == inf:
            return -inf
        ending = min(self._lead_seconds / self._decode_seconds, 1) if self._decode_seconds else 0
        forecast = self._load * (1 - ending) + self._inbound + self._router.inbound_at_peers
        if forecast < _NEARLY_FULL * places:
            self.batch.suffices(now)
        return forecast + 1 - places

    def expected_wait(self, ahead: float) -> float:
        """The seconds until there is room for a request that has `ahead` others before it."""
        if (excess := self.excess() + ahead) <= 0:
            return 0.0
        return excess * self._decode_seconds / self.places()

    def started(self) -> None:
        self._inbound += 1

    def sent(self, ticket: Ticket, worker: Worker, *, shows_start: bool) -> None:
        now = self._clock.time()
        if ticket.generation is None and ticket.started_at is not None:
            self._inbound -= 1
            self._lead_seconds += _SMOOTHING * (now - ticket.started_at - self._lead_seconds)
        load, ended = worker.in_flight, self._ended[worker]
        ticket.generation = GenerationLeg(worker, now, load, ended, shows_start)
        self._starting.pop(ticket, None)
        if shows_start:
            self._starting[ticket] = ticket.generation

    def first_output(self, ticket: Ticket) -> None:
        leg, now = self._starting.pop(ticket, None), self._clock.time()
        if leg is not None and ticket.request is not None:
            ended = self._ended[leg.worker] - leg.ended
            tokens = ticket.request.tokens
            self.batch.stream_started(now, now - leg.sent_at, tokens, leg.load, ended)

    def closed(self, ticket: Ticket, output_tokens: int) -> None:
        """`output_tokens` is 0 unless the request was answered."""
        leg, now = ticket.generation, self._clock.time()
        self._starting.pop(ticket, None)
        if leg is None:
            self._inbound -= 1
        if leg is None or not output_tokens:
            return
        seconds = now - max(leg.sent_at, ticket.output_at or 0)
        if ticket.output_at is None:
            self.batch.answer_ended(now, seconds, output_tokens, leg.load)
            seconds *= min(self.batch.at(now) / leg.load, 1)  # without its wait for a place
        self._timed += 1
        self._decode_seconds += max(_SMOOTHING, 1 / self._timed) * (seconds - self._decode_seconds)
        if self._itl_target and output_tokens >= _MIN_TIMED_TOKENS and seconds > 0:
            load = (leg.load + leg.worker.in_flight + 1) / 2
            self._learn_itl(load, seconds / (output_tokens - 1) / self._itl_target)

    def on_workers(self, workers: Sequence[Worker], usable: Sequence[Worker]) -> None:
        self._load = sum(worker.in_flight for worker in workers)
        self._ended = Counter({worker: self._ended[worker] for worker in workers})

    def on_assigned(self, lease: Lease) -> None:
        self._load += 1

    def on_released(self, lease: Lease) -> None:
        self._load -= 1
        self._ended[lease.worker] += 1

    def _check_oldest(self, now: float) -> None:
        """A flood must be stopped when the batch fills, and not only once an answer has ended."""
        for ticket, leg in self._starting.items():
            if ticket.request is not None:
                load = leg.load - (self._ended[leg.worker] - leg.ended)
                self.batch.stream_waits(now, now - leg.sent_at, ticket.request.tokens, load)
            break

    def _learn_itl(self, load: float, ratio: float) -> None:
        """`ratio` is an answer's ITL over the target. ITL grows more slowly than the load does, so
        the right limit is beyond `load / ratio`, on the side away from `load`.
        """
        bound, limit = load / ratio, self.itl_limit
        if limit == inf:
            self.itl_limit = bound if ratio > 1 else inf
        elif (bound < limit) == (ratio > 1):
            self.itl_limit += max(_SMOOTHING, 1 / max(limit, 2)) * (bound - limit)

    def _with_room(self, workers: Sequence[Worker]) -> Sequence[Worker]:
        size = min(self.batch.at(self._clock.time()), self.itl_limit)
        if size == inf:
            return workers
        most = max(size - 1, min(worker.in_flight for worker in workers))
        return [worker for worker in workers if worker.in_flight <= most]
