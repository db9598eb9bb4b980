"""One run of `profile`: what it shows, and the file that it keeps up to date."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import uvloop

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import StartupError, Stopped
from disagg_server.common.signals import stop_on_signals
from disagg_server.planner.profile.client import WorkerClient
from disagg_server.planner.profile.discover import discover
from disagg_server.planner.profile.file import read_profile, write_profile
from disagg_server.planner.profile.model import PrefillPoint, Profile, WorkerFacts
from disagg_server.planner.profile.sweep import Limits, Point, Sweep


class ProfileRun:
    """Profiles one worker, reports progress, and saves the file after every point."""

    def __init__(self, output: Path, limits: Limits, say: Callable[[str], object]) -> None:
        if os.path.exists(output) and not os.path.isfile(output):
            raise StartupError(f"cannot write {output}: it is not a plain file.")
        if not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK):
            raise StartupError(f"cannot write {output}: {output.parent} is no folder to write in.")
        self._output = output
        self._limits = limits
        self._say = say
        self._points = 0
        self._began = time.monotonic()

    def measure(self, url: str, settings: ProxySettings, given: Mapping[str, Any]) -> Profile:
        """However it ends, the file has every point that was measured."""
        try:
            profile = uvloop.run(self._measure(url, settings, given))
        except (Stopped, StartupError):
            if self._points:
                self._say(f"Stopped early. {self._output} has what was measured until then.")
            raise
        for note in profile.notes:
            self._say(f"Note: {note}")
        if not self._points:
            raise StartupError("nothing could be measured.")
        write_profile(profile, self._output)
        return profile

    async def _measure(
        self, url: str, settings: ProxySettings, given: Mapping[str, Any]
    ) -> Profile:
        client = WorkerClient(url, settings)
        try:
            with _cancel_on_signals():
                facts = await discover(client, given)
                await client.negotiate(facts.model)
                self._introduce(facts)
                return await Sweep(client, facts, self._limits, self._measured).run()
        finally:
            await client.close()

    def _introduce(self, facts: WorkerFacts) -> None:
        limit, kv = (
            f"{tokens:,} tokens" if tokens else "unknown"
            for tokens in (facts.context_limit, facts.kv_tokens)
        )
        self._say(
            f"Profiling {facts.model} ({facts.engine or 'unknown engine'}, {facts.layout}). "
            f"Context limit: {limit}. KV capacity: {kv}."
        )
        if not facts.kv_tokens:
            self._say("With --kv_tokens, batches would go up to the KV capacity.")

    def _keep_earlier(self) -> None:
        """This run may be cut short, and an earlier one may have taken an hour of GPUs."""
        backup = self._output.with_name(f"{self._output.name}.bak")
        if backup.exists() and _is_partial(self._output) and not _is_partial(backup):
            backup = self._output.with_name(f"{self._output.name}.partial.bak")
        try:
            backup.write_bytes(self._output.read_bytes())
        except OSError as error:
            raise StartupError(f"cannot write {backup}: {error.strerror}") from None
        self._say(f"The earlier {self._output} is now {backup}.")

    def _measured(self, profile: Profile, point: Point) -> None:
        if not self._points and self._output.exists():
            self._keep_earlier()
        write_profile(profile, self._output)
        self._points += 1
        if isinstance(point, PrefillPoint):
            what = f"prefill {point.prompt_tokens:>9,} tokens        first token"
            seconds = point.first_token_seconds
        else:
            what = f"decode  {point.prompt_tokens:>9,} tokens x {point.concurrency:<4} inter-token"
            seconds = point.inter_token_seconds
        self._say(
            f"{time.monotonic() - self._began:5.0f} s  {what} {1000 * seconds:>9,.1f} ms "
            f"{point.tokens_per_second:>11,.0f} tokens/s"
        )


def _is_partial(path: Path) -> bool:
    try:
        return not read_profile(path).complete
    except StartupError:
        return False


@contextlib.contextmanager
def _cancel_on_signals() -> Iterator[None]:
    """Cancel the running task, so that its requests are closed, then raise `Stopped`."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        loop.call_soon_threadsafe(task.cancel)

    try:
        with stop_on_signals(stop):
            yield
    except asyncio.CancelledError:
        if received:
            raise Stopped(received[0]) from None
        raise
