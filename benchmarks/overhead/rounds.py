"""Takes every measure of every contender, in interleaved rounds."""

import asyncio
import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from benchmarks.contenders import Contender
from benchmarks.deployment import Deployment, deploy
from benchmarks.failures import Failed, TooSlow
from benchmarks.overhead.measures import Measure, Sample, Trial
from benchmarks.overhead.results import Results, Series

_TRIAL_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    contenders: Sequence[Contender]
    measures: Sequence[Measure]
    rounds: int
    scale: float
    proxy_core: int

    @property
    def slow_rounds(self) -> int:
        """For slow contenders, and for the measures that need a new process each time."""
        return min((self.rounds + 1) // 2, 3)


async def run_rounds(plan: Plan, progress: Callable[[str], None]) -> Results:
    results: Results = {
        measure.name: {
            contender.name: Series()
            for contender in plan.contenders
            if measure.applies_to(contender)
        }
        for measure in plan.measures
    }
    async with AsyncExitStack() as stack:
        entrants = [_Entrant(contender, plan) for contender in plan.contenders]
        for entrant in entrants:
            stack.push_async_callback(entrant.stop)
        for number in range(plan.rounds):
            present = [each for each in entrants if number < plan.slow_rounds or not each.slow]
            for measure in plan.measures:
                if measure.fresh_process and number >= plan.slow_rounds:
                    continue
                progress(f"round {number + 1} of {plan.rounds}: {measure.name}")
                peaks = {
                    name: series.values[-1]
                    for name, series in results.get("peak", {}).items()
                    if series.values
                }
                for entrant in present:
                    series = results[measure.name].get(entrant.name)
                    if series is None or series.failure:
                        continue
                    try:
                        series.samples.append(await entrant.take(measure, peaks))
                    except Failed as failure:
                        series.failure = failure
                        progress(f"  {entrant.name} {failure.verdict}: {failure}")
            entrants.append(entrants.pop(0))  # So that nobody always goes first.
    return results


class _Entrant:
    """A contender whose process stays warm from one trial to the next."""

    def __init__(self, contender: Contender, plan: Plan) -> None:
        self.name = contender.name
        self.slow = contender.slow
        self._contender = contender
        self._plan = plan
        self._stack = AsyncExitStack()
        self._warm: Deployment | None = None
        self._start_failure: Failed | None = None

    async def take(self, measure: Measure, peaks: Mapping[str, float]) -> Sample:
        if measure.fresh_process:
            contender = self._contender.routing_by_cache() if measure.by_cache else self._contender
            async with AsyncExitStack() as stack:
                return await self._trial(measure, await self._start(contender, stack), peaks)
        try:
            self._warm = self._warm or await self._start(self._contender, self._stack)
            sample = await self._trial(measure, self._warm, peaks)
        except Failed:
            await self.stop()  # It may be left with a backlog, on the core that the others need.
            raise
        # Some clients slow down as their pool grows, so one trial's pool would tax the next.
        self._warm.workers.drop_connections()
        await asyncio.sleep(0.02)
        return sample

    async def stop(self) -> None:
        self._warm = None
        await self._stack.aclose()

    async def _start(self, contender: Contender, stack: AsyncExitStack) -> Deployment:
        if self._start_failure is None:
            try:
                return await stack.enter_async_context(deploy(contender, self._plan.proxy_core))
            except Failed as failure:
                self._start_failure = failure
        raise self._start_failure

    async def _trial(
        self, measure: Measure, deployment: Deployment, peaks: Mapping[str, float]
    ) -> Sample:
        limit = _TRIAL_SECONDS * max(self._plan.scale, 1)
        gc.collect()
        gc.disable()  # A pause of ours would show as the proxy's latency.
        try:
            async with asyncio.timeout(limit):
                return await measure.take(Trial(deployment, self._plan.scale, peaks))
        except TimeoutError:
            raise TooSlow(f"it did not finish in {limit:.0f} s") from None
        finally:
            gc.enable()
