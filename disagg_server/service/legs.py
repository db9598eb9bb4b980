"""What every order of legs shares: leasing a worker, calling it, and delivering its answer."""

import asyncio
from dataclasses import dataclass

from disagg_server.config.proxy import ProxySettings
from disagg_server.core.errors import ApiError
from disagg_server.core.fields import Fields
from disagg_server.core.reply import prompt_counts
from disagg_server.dialects.base import Dialect, Leg
from disagg_server.routing.pool import Lease
from disagg_server.routing.router import Router
from disagg_server.routing.worker import Worker
from disagg_server.service.background import Background
from disagg_server.service.call import Call
from disagg_server.service.corrections import correct_reply
from disagg_server.service.job import Job
from disagg_server.service.prompts import PromptReader
from disagg_server.service.relay import Relay
from disagg_server.upstream.exchange import Receiver, Transport


@dataclass(frozen=True, slots=True)
class Legs:
    router: Router
    prompts: PromptReader | None  # None where no policy looks at prompts
    dialect: Dialect
    transport: Transport
    settings: ProxySettings
    background: Background

    async def context_lease(self, job: Job) -> Lease:
        """Waits, if the pool holds prompts back until a worker has room."""
        pool, query = self.router.context, job.context_query()
        if not pool.holds:
            return pool.lease(query)
        leases: list[Lease] = []
        granted = asyncio.Event()

        def grant(lease: Lease) -> None:
            leases.append(lease)
            granted.set()

        withdraw = pool.request(query, grant)
        try:
            await granted.wait()
        except asyncio.CancelledError:
            if leases:
                leases[0].release()
            elif withdraw is not None:
                withdraw()
            raise
        return leases[0]

    def generation_lease(self, job: Job) -> Lease:
        reserved, job.reserved = job.reserved, None
        return reserved or self.router.generation.lease(job.query(job.context_address))

    def computed(self, lease: Lease, reply: Fields | None) -> None:
        """The leased worker has computed the prompt, and routing may learn from its `reply`."""
        prompt = lease.query.prompt
        if prompt is not None and self.prompts is not None:
            tokens, cached = prompt_counts(reply or {})
            if tokens:
                self.prompts.calibrate(prompt, tokens)
            lease.finish(tokens, cached)

    def call(
        self, worker: Worker, leg: Leg, receiver: Receiver | None = None, within: float = 1e9
    ) -> Call:
        """`within` shortens the time allowed for connecting."""
        limit = min(self.settings.connect_timeout, within)
        return Call(self.transport, self.dialect, worker, leg, limit, receiver)

    def call_generation(
        self, job: Job, worker: Worker, leg: Leg, context: Fields | None, within: float = 1e9
    ) -> Call:
        """A stream flows to the job's sink from here on. Follow this with `generated`."""
        if not job.request.stream:
            return self.call(worker, leg, None, within)
        job.relay = Relay(job.request, job.sink, context)
        return self.call(worker, leg, job.relay.feed, within)


async def generated(job: Job, call: Call) -> Fields | Relay:
    """Wait for a generation leg: its reply, or its stream with all but the end relayed."""
    try:
        if job.relay is None:
            return await call.reply()
        job.sink.follow(call)
        try:
            await call.body()
            job.relay.check_complete()
        except ApiError as error:
            raise call.failure(error) from None
        finally:
            job.sink.unfollow(call)
        return job.relay
    finally:
        call.close()


def deliver(job: Job, answer: Fields | Relay, context: Fields | None) -> None:
    if isinstance(answer, Relay):
        answer.context = context
        answer.end()
        return
    if not answer.get("choices"):
        raise ApiError(502, "The generation worker's reply has no choices.", code="bad_reply")
    if context is not None:
        correct_reply(job.request, answer, context)
    job.answer(answer)
