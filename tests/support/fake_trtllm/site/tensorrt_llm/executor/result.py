"""A request's result: one object, which grows each time it is iterated."""

import asyncio
import dataclasses
import itertools
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace

import torch

from tensorrt_llm._fake import OLD, record, script

EOS = 2
VOCAB_SIZE = 300
TIMES = (
    "arrival_time",
    "first_scheduled_time",
    "first_token_time",
    "last_token_time",
    "kv_cache_transfer_start",
    "kv_cache_transfer_end",
)


class RequestError(RuntimeError):
    pass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None
    generation_logits: object = None
    disaggregated_params: object = None
    request_perf_metrics: object = None


def _scores(id, count):
    """The token itself has -0.5, and the ids after it follow at -1.5, -2.5 and so on."""
    return {(id + n) % VOCAB_SIZE: Logprob(-0.5 - n, n + 1) for n in range(count)}


def _logits(rows):
    """Row `r` is filled with `r`, in half precision."""
    import numpy as np

    return torch.from_numpy(np.arange(rows, dtype="float16")[:, None].repeat(VOCAB_SIZE, 1))


class RequestOutput:
    __slots__ = (
        *("cached_tokens", "context_logits", "finished", "outputs", "request_id"),
        *("_aborted", "_handoff", "_params", "_prompt", "_script", "_streaming", "_tokens"),
    )

    def __init__(self, request_id, prompt, params, handoff, streaming):
        self._script = script()
        self._prompt, self._params, self._handoff = prompt, params, handoff
        self._streaming = streaming
        self._tokens = itertools.chain(self._script.get("tokens", ()), [EOS])
        if "tokens" not in self._script:
            self._tokens = itertools.cycle(range(100, 200))
        self._aborted = asyncio.Event()
        self.request_id = request_id
        self.outputs = [CompletionOutput(index) for index in range(params.n)]
        self.cached_tokens = self._script.get("cached_tokens", 0)
        self.context_logits = None
        self.finished = False

    def abort(self):
        record("abort", request_id=self.request_id)
        self._aborted.set()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        await asyncio.sleep(0)
        for _ in range(self._script.get("step", 1)) if self._streaming else itertools.count():
            await self._step()
            if self.finished:
                break
        return self

    async def _step(self):
        count = len(self.outputs[0].token_ids)
        if count == self._script.get("hold_after"):
            await self._aborted.wait()
        if "error" in self._script and count == self._script.get("error_after", 0):
            self.finished = True
            raise RequestError(self._script["error"])
        token = next(self._tokens, EOS)
        if not count and self._is("generation_only") and self._handoff.first_gen_tokens:
            token = self._handoff.first_gen_tokens[0]
        reason = self._ending(token, count + 1)
        for output in self.outputs:
            self._append(output, token if token == EOS else token + output.index)
            output.finish_reason = reason and self._script.get("finish_reason", reason)
        self.finished = reason is not None
        if self.finished and self._is("context_only"):
            self._hand_off()

    def _ending(self, token, count):
        params = self._params
        if self._aborted.is_set():
            return "cancelled"
        if not params.ignore_eos and token in (EOS, *(params.stop_token_ids or ())):
            return "stop"
        return "length" if count >= params.max_tokens else None

    def _append(self, output, token):
        params = self._params
        is_stop = not params.ignore_eos and token in (params.stop_token_ids or ())
        output.stop_reason = token if is_stop else None
        hidden = is_stop and not params.include_stop_str_in_output
        if not hidden and not (token == EOS and self._script.get("omit_eos")):
            output.token_ids.append(token)
            handed_over = self._is("generation_only") and len(output.token_ids) == 1
            if params.logprobs and not handed_over:
                output.logprobs.append(_scores(token, params.logprobs))
            elif params.logprobs and not OLD:
                output.logprobs += self._handoff.first_gen_log_probs or []
        if params.prompt_logprobs:
            targets = self._prompt[1:] + output.token_ids[:1]
            output.prompt_logprobs = [_scores(id, params.prompt_logprobs) for id in targets]
        if params.return_context_logits:
            self.context_logits = _logits(len(self._prompt))
        if params.return_generation_logits:
            logits = _logits(len(output.token_ids))
            output.generation_logits = logits[-1:] if self._streaming else logits
        if params.return_perf_metrics:
            times = {name: timedelta(seconds=n) for n, name in enumerate(TIMES, 1)}
            output.request_perf_metrics = SimpleNamespace(
                timing_metrics=SimpleNamespace(kv_cache_size=4096, **times),
                speculative_decoding=SimpleNamespace(
                    total_accepted_draft_tokens=2, total_draft_tokens=3
                ),
            )

    def _hand_off(self):
        outputs = self.outputs
        later = {
            "ctx_dp_rank": 0,
            "ctx_info_endpoint": "tcp://ctx:1",
            "first_gen_log_probs": [each.logprobs[0] for each in outputs if each.logprobs] or None,
            "first_gen_logits": [_logits(1)] if self._params.return_generation_logits else None,
        }
        handoff = dataclasses.replace(
            self._handoff,
            first_gen_tokens=[id for each in outputs for id in each.token_ids],
            ctx_request_id=self.request_id,
            opaque_state=b"\x00\xffstate",
            draft_tokens=[7, 8],
            **({} if OLD else later),
        )
        for output in outputs:
            output.disaggregated_params = handoff

    def _is(self, request_type):
        return self._handoff is not None and self._handoff.request_type == request_type
