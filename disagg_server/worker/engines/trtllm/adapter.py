"""TensorRT-LLM's `LLM` as an Engine. Importing this imports TensorRT-LLM."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import tensorrt_llm
from tensorrt_llm.llmapi import RequestError as RejectedRequest

from disagg_server.worker.cache_events import CacheEvent
from disagg_server.worker.engine import (
    KV_TRANSFER_FAILED,
    Delta,
    EngineInfo,
    Handoff,
    Load,
    Request,
    RequestError,
    Unavailable,
)
from disagg_server.worker.engines.trtllm.events import CacheEvents
from disagg_server.worker.engines.trtllm.inputs import (
    call_arguments,
    decode_images,
    features,
    has_penalties,
    lora_folders,
)
from disagg_server.worker.engines.trtllm.outputs import Progress
from disagg_server.worker.engines.trtllm.runtime import describe

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
# Timeout for reading statistics and KV events. Older versions return only after this long with no
# new record, so it must be shorter than an engine step.
READ_SECONDS = 0.005
_UNKNOWN = 2**31 - 1  # a limit that is left to the engine to enforce


class TrtllmEngine:
    """An `Engine` that runs requests through TensorRT-LLM's LLM API."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.info = _describe(llm)
        self._max_events = llm.args.kv_cache_config.event_buffer_max_size
        self._events = CacheEvents(self._max_events, self.info.tokens_per_block)
        self._iteration: Mapping[str, Any] = {}  # the statistics of the latest step
        self._active = 0
        self._tokens_generated = 0
        self._has_begun = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["TrtllmEngine"]:
        """Poll statistics and KV events in the background, and shut the LLM down on exit."""
        feeds = []
        if self._llm.args.enable_iter_perf_stats:
            feeds.append(self._follow("statistics", self._llm.get_stats, self._note_iteration))
        if self._max_events:
            feeds.append(self._follow("KV events", self._llm.get_kv_cache_events, self._events.add))
        tasks = [asyncio.create_task(feed) for feed in feeds]
        try:
            yield self
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._llm.shutdown()

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        result = progress = None
        self._active += 1
        try:
            images = await asyncio.to_thread(decode_images, request) if request.images else []
            arguments = call_arguments(request, images, lora_folders(self._llm))
            result = self._llm.generate_async(**arguments)
            self._has_begun.set()
            progress = Progress(request, arguments["sampling_params"])
            async for _ in result:
                if message := getattr(result, "error", None):
                    raise RejectedRequest(message)
                for delta in progress.advance(result):
                    self._tokens_generated += delta.token is not None
                    yield delta
                if progress.finished:
                    return
            raise Unavailable("TensorRT-LLM ended the request without saying why")
        except (RequestError, Unavailable):
            raise
        except Exception as error:
            if fault := self.fault():
                raise Unavailable(f"{fault}: {describe(error)}") from error
            # TensorRT-LLM validates some arguments with assertions.
            if not isinstance(error, RejectedRequest | ValueError | AssertionError):
                raise
            pulling = request.type == "generation_only" and progress and not progress.started
            code = KV_TRANSFER_FAILED if pulling else None
            raise RequestError(describe(error), code=code) from error
        finally:
            self._active -= 1
            if result is not None and not result.finished and not self.fault():
                result.abort()

    def release(self, handoff: Handoff) -> None:
        # The LLM API cannot free a hand-off, and cannot abort a request that has already replied.
        log.debug("Hand-off %s is left to kv_transfer_timeout_ms", handoff.shared_id)

    def take_events(self) -> Sequence[CacheEvent]:
        return self._events.take()

    def stats(self) -> Mapping[str, int | str]:
        return {
            "engine": self.info.name,
            "tokens_generated": self._tokens_generated,
            "requests_active": self._active,
        }

    def load(self) -> Load:
        step = self._iteration
        cache, batch = step.get("kvCacheStats") or {}, step.get("inflightBatchingStats") or {}
        # An idle engine takes no steps, so its last counts of requests may be long out of date.
        queued = step.get("numQueuedRequests", 0) + batch.get("numPausedRequests", 0)
        waiting = min(queued, self._active)
        used, total = cache.get("usedNumBlocks", 0), cache.get("maxNumBlocks", 0)
        return Load(used, total, self._active - waiting, waiting)

    def fault(self) -> str | None:
        # Private, but it is what TensorRT-LLM's own /health calls.
        return None if self._llm._check_health() else "TensorRT-LLM's executor has stopped"

    def _note_iteration(self, statistics: Mapping[str, Any]) -> None:
        self._iteration = statistics

    async def _follow(
        self,
        what: str,
        read: Callable[[float], list[Any]],
        note: Callable[[Mapping[str, Any]], None],
    ) -> None:
        """Poll `read` in a thread, because in newer versions even the `_async` variants block."""
        await self._has_begun.wait()  # older versions fail if asked before their first request
        failing = False
        while True:
            try:
                for record in await asyncio.to_thread(read, READ_SECONDS):
                    note(record)
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("Cannot read TensorRT-LLM's %s: %s", what, describe(error))
                failing = True
            await asyncio.sleep(POLL_SECONDS)


def _describe(llm: Any) -> EngineInfo:
    args = llm.args
    # No public attribute gives the model's shape, and the tokenizer's vocabulary size can differ
    # from the model's.
    config = getattr(llm, "_hf_model_config", None)
    config = getattr(config, "text_config", None) or config

    def shape(name: str) -> int:
        return getattr(config, name, None) or 0

    endpoints = getattr(llm, "disaggregated_params", {}).get("ctx_info_endpoint") or ""
    return EngineInfo(
        name="trtllm",
        simulated=False,
        vocab_size=shape("vocab_size") or len(llm.tokenizer.tokenizer),
        max_seq_len=args.max_seq_len or shape("max_position_embeddings") or _UNKNOWN,
        max_batch_size=args.max_batch_size or _UNKNOWN,
        tokens_per_block=args.kv_cache_config.tokens_per_block,
        context_endpoint=endpoints if isinstance(endpoints, str) else endpoints[0],
        features=features(llm),
        has_penalties=has_penalties(llm),
        max_beam_width=args.max_beam_width or 1,
        hidden_size=shape("hidden_size"),
        num_layers=shape("num_hidden_layers"),
        num_heads=shape("num_attention_heads"),
        version=tensorrt_llm.__version__,
        backend="tensorrt-llm",
        tensor_parallel_size=args.tensor_parallel_size,
        pipeline_parallel_size=args.pipeline_parallel_size,
        context_parallel_size=args.context_parallel_size,
    )
