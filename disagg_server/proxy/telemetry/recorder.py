"""Opening and closing request records, from which all metrics, traces and logs are made."""

import asyncio
import logging
import random
import re
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Annotated, Any

import msgspec

from disagg_server.common.config.models import Config
from disagg_server.common.core.fields import BAD_JSON
from disagg_server.common.core.labels import DEFAULT_REVISION
from disagg_server.common.core.request import (
    _CONVERSATION_HEADERS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
)
from disagg_server.proxy.telemetry import timings, usage
from disagg_server.proxy.telemetry.history import History
from disagg_server.proxy.telemetry.metrics import RELAYED, Metrics
from disagg_server.proxy.telemetry.record import CLIENT_LEFT, RequestRecord
from disagg_server.proxy.telemetry.timing_files import timing_file
from disagg_server.proxy.telemetry.traces import make_tracer
from disagg_server.proxy.telemetry.traffic_files import TrafficFiles

log = logging.getLogger(__name__)

_ROUTES = {COMPLETIONS: "completions", CHAT: "chat", RESPONSES: "responses", MESSAGES: "messages"}
# A request id goes into headers, logs and workers' own ids, so one that does not match is replaced.
_is_id = re.compile(rb"[\w.:=+/@-]{1,128}").fullmatch
_is_traceparent = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}").fullmatch
_is_tracestate = re.compile(rb"[ -~]{1,512}").fullmatch
# Workers pick a data-parallel rank by these, or schedule a conversation's turns together.
_CONVERSATION = frozenset({*_CONVERSATION_HEADERS, b"x-sgl-routing-key"})
_is_conversation_id = re.compile(rb"[ -~\x80-\xff]{1,1024}").fullmatch
_is_header_value = re.compile(rb"[ -~\x80-\xff]+").fullmatch


class _Usage(msgspec.Struct, gc=False):
    # Bounded, because one absurd count from a worker would distort the counter permanently.
    completion_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


_decode_usage = msgspec.json.Decoder(_Usage).decode


class Recorder:
    """Opens a record for each request, and on closing it feeds every kind of telemetry."""

    def __init__(self, config: Config, salt: bytes | None = None) -> None:
        """`salt` is for the recording. Raises `StartupError` if a folder cannot be written."""
        # The open records, by the task that serves each. The handler adds and removes them.
        self.running: dict[asyncio.Task[Any], RequestRecord] = {}
        self.metrics = Metrics(self.running.values())
        self.history = History()
        # Finished hand-offs that /perf_metrics has not yet returned.
        self.unclaimed: deque[timings.Entry] = deque(maxlen=config.perf_metrics_max_requests)
        self._returns_timing = config.return_perf_metrics
        self._access_log = config.proxy.access_log
        self._forwarded = [name.encode() for name in dict.fromkeys(config.proxy.forward_headers)]
        self._returned = tuple(dict.fromkeys(config.proxy.return_headers))
        self._passes_headers = bool(self._forwarded or self._returned)
        folder = config.perf_metrics_output_dir
        self._file = timing_file(folder) if folder else None
        folder = config.proxy.record_dir
        self._traffic = TrafficFiles(folder, config.proxy, salt) if folder else None
        endpoint = config.otlp_config and config.otlp_config.otlp_traces_endpoint
        self._tracer = make_tracer(endpoint) if endpoint else None
        self._random_bits = random.Random().getrandbits

    def open(self, path: str, header_list: Iterable[tuple[bytes, bytes]]) -> RequestRecord:
        headers = dict(header_list)
        id = headers.get(b"x-request-id")
        own_id = id is None or not _is_id(id)
        if id is None or own_id:
            id = b"%024x" % self._random_bits(96)
        record = RequestRecord(id, _ROUTES.get(path, RELAYED), monotonic(), [], [], own_id)
        if (parent := headers.get(b"traceparent")) and _is_traceparent(parent):
            record.passed_on = ((b"traceparent", parent),)
            if (state := headers.get(b"tracestate")) and _is_tracestate(state):
                record.passed_on += ((b"tracestate", state),)
        if self._tracer is not None and record.route is not RELAYED:
            record.trace, record.passed_on = self._tracer.start(path, record), ()
        if not _CONVERSATION.isdisjoint(headers):
            ids = ((name, text.strip()) for name, text in headers.items() if name in _CONVERSATION)
            record.passed_on += tuple(each for each in ids if _is_conversation_id(each[1]))
        if self._passes_headers:
            record.returned, passed = self._returned, dict(record.passed_on)
            record.passed_on += tuple(
                (name, headers[name])
                for name in self._forwarded
                if name not in passed and _is_header_value(headers.get(name, b""))
            )
        if self._returns_timing or self._file is not None:
            record.wants_timing = self._returns_timing and headers.get(timings.ASK[0]) == b"1"
            record.asks_timing = record.wants_timing or self._file is not None
            if record.asks_timing:
                record.passed_on += (timings.ASK,)
        return record

    def close(self, record: RequestRecord) -> None:
        record.ended_at = monotonic()
        if record.answers is None:
            record.output_tokens = count_output(record)
        else:
            tokens = _tenants_tokens(record, record.answers)
            record.prompt_tokens, record.cached_tokens = tokens.prompt, tokens.cached
            record.output_tokens = tokens.output
            record.answers = None  # they refer to the record
        if record.outlines:
            if self._traffic is not None and (record.status == 200 or record.output_tokens):
                self._traffic.add(record, record.outlines, _prompt_tokens(record))
            record.outlines = ()
        record.usage, record.passed_on = None, ()  # they may keep a whole reply or header alive
        self.metrics.add(record)
        if self._access_log:
            _log(record)
        if record.route is RELAYED:
            return
        if record.trace is not None:
            record.trace.close(record)
            record.trace = None
        self.history.add(record)
        if record.legs:
            if self.unclaimed.maxlen and record.status == 200:
                self.unclaimed.extend(timings.entries(record))
            if self._file is not None:
                self._file.add(msgspec.json.encode(timings.line(record)))
            for leg in record.legs if self.unclaimed.maxlen else ():
                leg.handoff_id = None  # a worker's, so it may be too large for the history

    async def stop(self) -> None:
        """Write out what is still in memory."""
        if self._file is not None:
            await self._file.close()
        if self._traffic is not None:
            await self._traffic.close()
        if self._tracer is not None:
            await self._tracer.close()


def _tenants_tokens(record: RequestRecord, answers: list[usage.Answer]) -> usage.Tokens:
    """A request that fails before its client has had any of the answer counts for nothing."""
    if record.usage is not None and (tokens := usage.reported(record.usage)):
        return tokens
    if record.status in (200, CLIENT_LEFT) or record.delivered:
        return usage.counted(answers)
    return usage.Tokens()


def _prompt_tokens(record: RequestRecord) -> int | None:
    """As a worker counted them. A later leg's prompt may hold part of the answer."""
    if record.usage is not None and (tokens := usage.reported(record.usage)):
        return tokens.prompt
    return next((leg.prompt_tokens for leg in record.legs if leg.prompt_tokens), None)


def count_output(record: RequestRecord) -> int:
    """A stream without usage is taken to have had one token in each event."""
    usage = record.usage
    if usage is not None:
        try:
            if isinstance(usage, msgspec.Raw):
                return _decode_usage(usage).completion_tokens
            return msgspec.convert(usage, _Usage).completion_tokens
        except BAD_JSON:
            pass
    outputs = sum(leg.outputs for leg in record.legs)
    # If the prefill worker's one token was the whole answer, no leg counted an output event.
    return outputs or (1 if record.stream and record.status == 200 else 0)


def _log(record: RequestRecord) -> None:
    seconds = record.ended_at - record.arrived_at
    workers = {role: record.last_leg(role) for role in ("context", "generation")}
    fields = {
        "route": record.route,
        "status": record.status,
        "seconds": round(seconds, 4),
        "output_tokens": record.output_tokens,
        "attempts": record.attempts,
        **({"model": record.model} if record.model else {}),
        **({"revision": record.revision} if record.revision not in ("", DEFAULT_REVISION) else {}),
        **{f"{role}_worker": leg.worker for role, leg in workers.items() if leg},
    }
    if name := record.tenant.name:
        fields |= {
            "tenant": name,
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
        }
    log.info("Request ended", extra=record.log_fields() | {"fields": fields})
