"""What makes cache-aware routing exact, where it is to be had: KV events, and a tokenizer."""

import asyncio
import logging
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field

from disagg_server.config.models import Config
from disagg_server.core.kv_events import KvEvent
from disagg_server.routing.index import PrefixIndex
from disagg_server.routing.router import Router
from disagg_server.routing.worker import Worker
from disagg_server.service.prompts import PromptReader, Tokenizer
from disagg_server.tokenizer.load import load_tokenizer

log = logging.getLogger(__name__)


@dataclass
class EventTarget:
    """Takes one address's events, for each pool that it is in."""

    indexes: list[tuple[PrefixIndex, Worker]] = field(default_factory=list)
    live: bool = False
    gaps: int = 0

    def apply(self, event: KvEvent) -> None:
        for index, worker in self.indexes:
            index.apply(worker, event)

    def gap(self) -> None:
        self.gaps += 1

    def connected(self, live: bool) -> None:
        self.live = live


def event_targets(config: Config, router: Router) -> dict[str, EventTarget]:
    """By URL, so that a mixed worker has one reader: reading takes events away."""
    targets: dict[str, EventTarget] = defaultdict(EventTarget)
    for section, pool in ((config.context, router.context), (config.generation, router.generation)):
        if section.router.type == "kv_cache_aware" and pool.index is not None:
            for worker in pool.workers:
                targets[worker.address.url].indexes.append((pool.index, worker))
    return dict(targets)


def tokenizer_name(config: Config) -> str | None:
    """Only ever from the config: a client's `model` must not choose what we download."""
    for section in (config.generation, config.context):
        kind, args = section.router.type, section.router.args
        if kind == "kv_cache_aware" or (kind == "conversation" and args.get("use_token_ids")):
            name = args.get("tokenizer_dir") or args.get("model_path")
            if name := name or section.worker_args.get("model"):
                return str(name)
    return None


async def give_tokenizer(reader: PromptReader, name: str) -> None:
    loading: Future[Tokenizer] = Future()
    loading.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loading.set_result(load_tokenizer(name))
        except Exception as error:
            loading.set_exception(error)

    # A daemon, so that a download that hangs cannot hold up our exit.
    threading.Thread(target=load, name="load-tokenizer", daemon=True).start()
    try:
        reader.tokenizer = await asyncio.wrap_future(loading)
    except Exception as error:
        log.warning("Text is routed by its bytes, for want of a tokenizer: %s", error)
    else:
        log.info("Text is routed by its tokens, with the tokenizer of %s", name)
