"""The tokenizers that make cache-aware routing exact, where the config names them."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary

from disagg_server.common.config.models import Config
from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.common.tokenizer.load import load_tokenizer
from disagg_server.proxy.models.model import Model
from disagg_server.proxy.pipeline.prompts import PromptReader

log = logging.getLogger(__name__)


def _default_tokenizer(config: Config) -> str | None:
    """Only ever from the config: a client's `model` must not choose what we download."""
    for section in (config.generation, config.context):
        kind, args = section.router.type, section.router.args
        if kind == "kv_cache_aware" or (kind == "conversation" and args.get("use_token_ids")):
            name = args.get("tokenizer_dir") or args.get("model_path")
            if name := name or section.worker_args.get("model"):
                return str(name)
    return None


class Tokenizers:
    """Loads each tokenizer once, and gives it to the pools of the model that it belongs to."""

    def __init__(self, config: Config) -> None:
        self._settings = config.proxy
        self._default = _default_tokenizer(config)
        served = (each.worker_args for each in (config.context, config.generation))
        names = [args.get(key) for args in served for key in ("model", "served_model_name")]
        self._default_models = {_last_part(str(name)) for name in (self._default, *names) if name}
        indexed = config.context.router.indexed or config.generation.router.indexed
        wanted = [self._default, *(each.tokenizer for each in config.proxy.models.values())]
        self._names = set(filter(None, wanted)) if indexed else set()
        self._loaded: dict[str, HubTokenizer] = {}
        self._readers: WeakKeyDictionary[PromptReader, str | None] = WeakKeyDictionary()

    async def load(self) -> None:
        await asyncio.gather(*map(self._load, self._names))

    def give(self, model: Model, *, only: bool) -> None:
        """`only` says that there is no other model, so that the sections' tokenizer is its own."""
        name = self._settings.model_settings(model.names).tokenizer
        if only or not self._default_models.isdisjoint(map(_last_part, model.names)):
            name = name or self._default
        for reader in filter(None, (pool.prompts for pool in model.pools)):
            self._readers[reader] = name
            reader.tokenizer, reader.base_models = self._loaded.get(name or ""), model.names

    async def _load(self, name: str) -> None:
        loading: Future[HubTokenizer] = Future()
        loading.set_running_or_notify_cancel()

        def load() -> None:
            try:
                loading.set_result(load_tokenizer(name))
            except Exception as error:
                loading.set_exception(error)

        # A daemon, so that a download that hangs cannot hold up our exit.
        threading.Thread(target=load, name="load-tokenizer", daemon=True).start()
        try:
            self._loaded[name] = await asyncio.wrap_future(loading)
        except Exception as error:
            log.warning("Text is routed by its bytes, for want of a tokenizer: %s", error)
            return
        log.info("Text is routed by its tokens, with the tokenizer of %s", name)
        for reader, wanted in self._readers.items():
            if wanted == name:
                reader.tokenizer = self._loaded[name]


def _last_part(name: str) -> str:
    """Workers differ in whether they call a model by its whole path or its folder."""
    return PurePosixPath(name).name
