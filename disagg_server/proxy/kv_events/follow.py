"""Reads one worker's KV events, whatever its engine."""

import httpx

from disagg_server.common.net.upstream.exchange import Transport
from disagg_server.proxy.kv_events.aggregator import KvEventAggregator
from disagg_server.proxy.kv_events.intervals import Intervals
from disagg_server.proxy.kv_events.listener import Listener
from disagg_server.proxy.kv_events.trtllm import TrtllmReader
from disagg_server.proxy.kv_events.zmq_reader import ZmqReader
from disagg_server.proxy.kv_events.zmq_sources import DIRECTORIES

__all__ = ["Listener", "follow"]


async def follow(
    dialect: str,
    url: str,
    http: httpx.AsyncClient,
    transport: Transport,
    listener: Listener,
    *,
    by_rank: bool = False,
    intervals: Intervals | None = None,
) -> None:
    """Runs until cancelled, or returns once it is clear that the events cannot be read.

    Run only one for each worker: TensorRT-LLM gives each event to a single reader.
    """
    aggregator, intervals = KvEventAggregator(url, listener), intervals or Intervals()
    if directory := DIRECTORIES.get(dialect):
        await ZmqReader(url, directory, http, aggregator, intervals, by_rank=by_rank).run()
    else:
        await TrtllmReader(url, transport, aggregator, intervals).run()
