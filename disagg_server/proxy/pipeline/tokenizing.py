"""The tokenizer that makes cache-aware routing exact, where the config names one."""

import asyncio
import logging
import threading
from concurrent.futures import Future

from disagg_server.common.config.models import Config
from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.common.tokenizer.load import load_tokenizer
from disagg_server.proxy.pipeline.prompts import PromptReader

log = logging.getLogger(__name__)


def _tokenizer_name(config: Config) -> str | None:
    """Only ever from the config: a client's `model` must not choose what we download."""
    for section in (config.generation, config.context):
        kind, args = section.router.type, section.router.args
        if kind == "kv_cache_aware" or (kind == "conversation" and args.get("use_token_ids")):
            name = args.get("tokenizer_dir") or args.get("model_path")
            if name := name or section.worker_args.get("model"):
                return str(name)
    return None


async def give_tokenizer(reader: PromptReader | None, config: Config) -> None:
    name = _tokenizer_name(config)
    if reader is None or name is None:
        return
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
        reader.tokenizer = await asyncio.wrap_future(loading)
    except Exception as error:
        log.warning("Text is routed by its bytes, for want of a tokenizer: %s", error)
    else:
        log.info("Text is routed by its tokens, with the tokenizer of %s", name)
