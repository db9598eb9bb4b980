"""Validates a request's body and translates it into engine requests."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from disagg_server.worker.checks import check_ids, check_request
from disagg_server.worker.engine import (
    EngineInfo,
    Handoff,
    Request,
    RequestError,
    Sampling,
    Tokenizer,
)
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.frontends.choices import MAX_CHOICES, requests_for
from disagg_server.worker.frontends.http.chat import ChatRenderer, template_message
from disagg_server.worker.frontends.http.guides import guide_of
from disagg_server.worker.frontends.http.schema import (
    UNSUPPORTED,
    ChatBody,
    CompletionBody,
)
from disagg_server.worker.frontends.text import TextOptions
from disagg_server.worker.kv.handoff import DisaggregatedParams, check_signature, from_params
from disagg_server.worker.model import unpack_tokens

DEFAULT_COMPLETION_TOKENS = 16
WORKER_ID_BITS = 40  # TensorRT-LLM leaves request ids of this size to the workers


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A validated completion or chat request: its body, engine requests and text options."""

    body: CompletionBody | ChatBody
    requests: Sequence[Request]  # one for each choice: all samples of a prompt, then the next
    samples: int  # for each prompt
    echoes: Sequence[str]  # for each prompt: the text that its choices start with
    text: TextOptions


class Translator:
    """Validates and tokenizes request bodies for one engine."""

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer, settings: Settings) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._settings = settings
        self._chats = ChatRenderer(tokenizer)

    def parse(self, body: CompletionBody | ChatBody, signature: str | None) -> ParsedRequest:
        _refuse_unsupported(body)
        given = [self._chat_prompt(body)] if isinstance(body, ChatBody) else _prompts(body)
        samples = body.n or 1
        if len(given) * samples > MAX_CHOICES:
            raise RequestError(f"n times the prompts must be at most {MAX_CHOICES}", param="n")
        prompts = [self._tokens(prompt, body) for prompt in given]
        sampling = _sampling(body)
        name = "messages" if isinstance(body, ChatBody) else "prompt"
        for prompt in prompts:
            check_request(Request(prompt, sampling), self._info, prompt_name=name)

        params = body.disaggregated_params
        type = params.request_type if params else "context_and_generation"
        handoff = Handoff()
        if params and type != "context_and_generation":
            if len(prompts) * samples > 1:
                what = "n" if samples > 1 else "prompt"
                raise RequestError(f"a {type} request takes one prompt, and n=1", param=what)
            if type == "context_only" and body.stream:
                raise RequestError("a context_only request cannot stream", param="stream")
            check_signature(self._settings.internal_request_auth_key, params, signature)
            handoff = _handoff(params)
            check_ids(handoff.first_tokens, self._info, "first_gen_tokens")

        requests = [
            request
            for prompt in prompts
            for request in requests_for(
                Request(prompt, sampling, type, handoff, body.cache_salt), samples
            )
        ]
        stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
        text = TextOptions(
            stop=tuple(filter(None, stop)),
            include_stop=bool(body.include_stop_str_in_output),
            skip_special_tokens=body.skip_special_tokens is not False,
        )
        echoes = [self._echo(prompt) if body.echo else "" for prompt in given]
        return ParsedRequest(body, requests, samples, echoes, text)

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        messages = [template_message(message) for message in body.messages]
        if body.chat_template is not None and not self._settings.allow_request_chat_template:
            raise RequestError(
                "chat_template is refused unless the worker sets allow_request_chat_template",
                param="chat_template",
            )
        if body.prompt_token_ids is not None:
            return body.prompt_token_ids
        if body.prompt_token_ids_b64 is not None:
            if len(body.prompt_token_ids_b64) % 4:
                name = "prompt_token_ids_b64"
                raise RequestError(f"{name} must hold little-endian int32 values", param=name)
            return unpack_tokens(body.prompt_token_ids_b64)
        if not messages:
            raise RequestError("messages must not be empty", param="messages")
        text = self._chats.render(body, messages)
        return self._tokenizer.encode(text, add_special_tokens=bool(body.add_special_tokens))

    def _tokens(self, prompt: str | list[int], body: CompletionBody | ChatBody) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        special = body.add_special_tokens is not False
        return self._tokenizer.encode(prompt, add_special_tokens=special)

    def _echo(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        # A generation leg gets token ids in place of the client's text, so drop the BOS that
        # tokenization added.
        added = self._tokenizer.encode("", add_special_tokens=True)
        start = len(added) if prompt[: len(added)] == added else 0
        return self._tokenizer.decode(prompt[start:], skip_special_tokens=False)


def _handoff(params: DisaggregatedParams) -> Handoff:
    handoff = from_params(params)
    request_id, generation_first = handoff.shared_id, handoff.generation_first
    if params.request_type == "context_only" and not generation_first:
        if request_id is None:
            request_id = secrets.randbits(WORKER_ID_BITS)
        return Handoff(request_id, disagg_request_id=handoff.disagg_request_id)
    if request_id is None:
        name = "disagg_request_id" if generation_first else "ctx_request_id"
        raise RequestError(f"this {params.request_type} request needs {name}", param=name)
    if len(handoff.first_tokens) != 1 and not generation_first:
        raise RequestError("first_gen_tokens must hold one token", param="first_gen_tokens")
    return handoff


def _unsupported(what: str, param: str) -> RequestError:
    return RequestError(f"this worker does not support {what}", param=param)


def _refuse_unsupported(body: CompletionBody | ChatBody) -> None:
    for name, harmless in UNSUPPORTED.items():
        value = getattr(body, name)
        if value is not None and value not in harmless:
            raise _unsupported(name, name)
    if body.best_of not in (None, body.n or 1):
        raise _unsupported("best_of other than n", "best_of")
    if isinstance(body, ChatBody):
        if body.echo:
            raise _unsupported("echo in a chat", "echo")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    elif body.tools or body.tool_choice not in (None, "none", "auto"):
        raise _unsupported("tools outside a chat", "tools")
    elif body.echo and body.logprobs is not None:
        raise _unsupported("echo together with logprobs", "echo")
    if body.stream_options and not body.stream:
        raise RequestError("stream_options needs stream to be true", param="stream_options")


def _prompts(body: CompletionBody) -> Sequence[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise RequestError("prompt mixes token ids with whole prompts", param="prompt")
    return cast(list[str | list[int]], body.prompt)


def _sampling(body: CompletionBody | ChatBody) -> Sampling:
    max_tokens = body.max_completion_tokens or body.max_tokens
    if isinstance(body, ChatBody):
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
    else:
        logprobs = body.logprobs
        max_tokens = max_tokens or DEFAULT_COMPLETION_TOKENS
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens or 0,
        temperature=1.0 if body.temperature is None else body.temperature,
        top_p=1.0 if body.top_p is None else body.top_p,
        top_k=max(0, body.top_k or 0),
        min_p=body.min_p or 0.0,
        seed=body.seed,
        presence_penalty=body.presence_penalty or 0.0,
        frequency_penalty=body.frequency_penalty or 0.0,
        repetition_penalty=body.repetition_penalty or 1.0,
        ignore_eos=bool(body.ignore_eos),
        stop_token_ids=frozenset(body.stop_token_ids or ()),
        logprobs=logprobs,
        bad_token_ids=frozenset(body.bad_token_ids or ()),
        guided_decoding=guide_of(body),
    )
