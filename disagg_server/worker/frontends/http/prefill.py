"""Remote prefill over HTTP, on a context worker of ours or of TensorRT-LLM's."""

import asyncio
import logging
import re
from typing import Any

import msgspec
from msgspec import Struct

from disagg_server.common.config.urls import normalise_url
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.request import COMPLETIONS
from disagg_server.common.net.upstream.exchange import TransportError
from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.common.net.upstream.tls import worker_tls
from disagg_server.worker.checks import features_of, with_positive_top_p
from disagg_server.worker.engine import Delta, Guide, Request, RequestError, Sampling, Unavailable
from disagg_server.worker.engines.remote_prefill import PREFILL_SECONDS
from disagg_server.worker.kv.handoff import Usage, decode_handoff, encode_handoff, first_token

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5.0
MAX_REPLY_BYTES = 128 << 20

ID = "disagg_request_id"
_PLAIN = (
    *("max_tokens", "min_tokens", "top_k", "min_p", "seed", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
# The features that allow remote prefill. A request body can express the first two, and only the
# generation leg needs `return_perf_metrics`.
_FEATURES = frozenset(["bad_token_ids", "guided_decoding", "return_perf_metrics"])
# Fields that some versions of the context worker reject as unknown.
_OPTIONAL = ("bad_token_ids", "cache_salt", "logprobs", "response_format")


class _Choice(Struct):
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    disaggregated_params: dict[str, Any] | None = None


class _Reply(Struct):
    choices: tuple[_Choice]
    usage: Usage = msgspec.field(default_factory=Usage)


class _Refusal(Struct):
    error: str | None = None  # from validation
    message: str | None = None  # from the engine


def context_address(url: str) -> Address:
    try:
        return Address.parse(normalise_url(url))
    except ValueError as error:
        raise StartupError(f"--remote-prefill-endpoint {error}.") from None


class HttpPrefill:
    """A PrefillTransport over HTTP. It remembers which fields its worker rejects as unknown."""

    def __init__(self, address: Address, model: str) -> None:
        self._address = address
        self._model = model
        self._transport = FastTransport(worker_tls(None), (), MAX_REPLY_BYTES)
        self._unknown: set[str] = set()

    async def aclose(self) -> None:
        await self._transport.close()

    def carries(self, request: Request) -> bool:
        guide = request.sampling.guided_decoding
        if not _FEATURES.issuperset(features_of(request)) or (guide and not _format(guide)):
            return False
        return self._unknown.isdisjoint(self._body(request))

    async def prefill(self, request: Request, abandoned: asyncio.Event) -> Delta:
        body = self._body(request)
        status, reply = await self._post(msgspec.json.encode(body), abandoned)
        if status != 200:
            raise self._refusal(body, status, reply)
        try:
            return _delta(msgspec.json.decode(reply, type=_Reply), request.sampling)
        except (ValueError, RecursionError, RequestError) as error:
            raise Unavailable(f"the context worker's reply cannot be read: {error}") from error

    def _body(self, request: Request) -> dict[str, Any]:
        sampling, unset = with_positive_top_p(request.sampling), Sampling()
        params = encode_handoff(request.handoff, request.type)
        if ID in self._unknown:
            params.pop(ID, None)
        guide = sampling.guided_decoding
        body = {
            "model": self._model,
            "prompt": list(request.prompt),
            # Always send these two, because a worker may take other defaults from the model.
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **{n: v for n in _PLAIN if (v := getattr(sampling, n)) != getattr(unset, n)},
            "stop_token_ids": sorted(sampling.stop_token_ids) or None,
            "bad_token_ids": sorted(sampling.bad_token_ids) or None,
            # To TensorRT-LLM, 0 means no logprobs at all.
            "logprobs": None if sampling.logprobs is None else max(1, sampling.logprobs),
            "response_format": guide and _format(guide),
            "cache_salt": request.cache_salt,
            "disaggregated_params": params,
        }
        return {name: value for name, value in body.items() if value is not None}

    async def _post(self, body: bytes, abandoned: asyncio.Event) -> tuple[int, bytes]:
        # No signature is needed: only a generation request carries a hand-off to sign.
        exchange = self._transport.send(
            self._address, COMPLETIONS, (), body, connect_timeout=CONNECT_SECONDS
        )

        async def hang_up() -> None:
            await abandoned.wait()
            exchange.hang_up()

        watcher = asyncio.create_task(hang_up())
        try:
            async with asyncio.timeout(PREFILL_SECONDS):
                reply = await exchange.result()
        except TransportError as error:
            raise Unavailable(f"the context worker failed: {error}") from error
        except TimeoutError:
            raise Unavailable(f"the context worker took over {PREFILL_SECONDS:g} s") from None
        finally:
            watcher.cancel()
            exchange.close()
        return exchange.status, reply

    def _refusal(self, body: dict[str, Any], status: int, reply: bytes) -> Exception:
        try:
            refusal = msgspec.json.decode(reply, type=_Refusal)
        except (ValueError, RecursionError):
            refusal = _Refusal()
        sent = {name for name in (*_OPTIONAL, ID) if name in body or name == ID}
        if status == 400 and (named := sent.intersection(re.findall(r"\w+", refusal.error or ""))):
            for name in sorted(named - self._unknown - {ID}):
                log.warning("The context worker refuses %s: such prompts stay here", name)
            self._unknown |= named
            return Unavailable(f"the context worker does not know {', '.join(sorted(named))}")
        cause = refusal.message or refusal.error
        if status in (400, 413):
            return RequestError(f"the context worker refused the request: {cause or status}")
        return Unavailable(f"the context worker answered {status}{f': {cause}' if cause else ''}")


def _format(guide: Guide) -> dict[str, Any] | None:
    """The guide as a `response_format`, or None if that field cannot express it."""
    match guide.kind:
        case "json_object":
            return {"type": "json_object"}
        case "regex":
            return {"type": "regex", "regex": guide.text}
        case "grammar":
            return {"type": "ebnf", "ebnf": guide.text}
        case "json_schema":
            try:
                return {"type": "json", "schema": msgspec.json.decode(guide.text, type=dict)}
            except (ValueError, RecursionError):
                return None
    return None


def _delta(reply: _Reply, sampling: Sampling) -> Delta:
    (choice,) = reply.choices
    handoff = token = None
    if choice.disaggregated_params:
        handoff, _ = decode_handoff(choice.disaggregated_params)
        token = first_token(handoff, sampling.logprobs)
    cached_tokens = reply.usage.cached_tokens
    if choice.finish_reason == "stop" and not (handoff and "remote_tail_start" in handoff.other):
        stop = choice.stop_reason if isinstance(choice.stop_reason, int) else None
        return Delta(token, "stop", cached_tokens, stop_token_id=stop)
    if choice.finish_reason not in ("length", "not_finished", "stop"):
        raise ValueError(f"its finish_reason is {choice.finish_reason}")
    if handoff is None or handoff.shared_id is None:
        return Delta(token, "length", cached_tokens)
    # With `remote_tail_start`, the generation worker computes the end of the prompt, so the context
    # worker's token is not final.
    return Delta(
        None if "remote_tail_start" in handoff.other else token, "length", cached_tokens, handoff
    )
