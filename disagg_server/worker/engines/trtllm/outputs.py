"""Turns TensorRT-LLM's cumulative results into deltas."""

from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from typing import Any

from disagg_server.worker.engine import (
    Delta,
    FinishReason,
    Handoff,
    PerfMetrics,
    Report,
    Request,
    Token,
    Unavailable,
)
from disagg_server.worker.engines.trtllm.handoffs import as_float32, from_engine, ranked
from disagg_server.worker.kv.handoff import first_token

# TensorRT-LLM ends a context request with `not_finished` when generation should continue.
_ENDINGS: dict[str, FinishReason] = {"stop": "stop", "length": "length", "not_finished": "length"}


class Progress:
    """Tracks how much of one request's result has been sent, and yields the rest as deltas."""

    def __init__(self, request: Request, params: Any) -> None:
        """`params` is the request's SamplingParams, after the engine added the model's stop ids."""
        self._request = request
        self._stop_ids = {params.end_id, *(params.stop_token_ids or ())}
        self._sent = [0] * request.sampling.num_beams_returned
        self._unfinished = set(range(len(self._sent)))

    @property
    def started(self) -> bool:
        return any(self._sent)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def advance(self, result: Any) -> Iterator[Delta]:
        for output in result.outputs:
            if output.index in self._unfinished:
                yield from self._deltas(result, output)

    def _deltas(self, result: Any, output: Any) -> Iterator[Delta]:
        request, index, ids = self._request, output.index, output.token_ids
        if output.finish_reason not in (None, *_ENDINGS):
            raise Unavailable(f"TensorRT-LLM ended the request: {output.finish_reason}")
        ending = _ENDINGS.get(output.finish_reason)
        handoff = self._handoff(output, ending)
        cached_tokens = getattr(result, "cached_tokens", 0)

        def delta(token: Token | None, reason: FinishReason | None) -> Delta:
            if reason:
                self._unfinished.remove(index)
            report = partial(_report, request, result, output, self._sent[index])
            return Delta(token, reason, cached_tokens, handoff, index, report=report)

        for position in range(self._sent[index], len(ids)):
            self._sent[index] += 1
            reason: FinishReason | None = None
            # With ignore_eos the engine ignores stop tokens too, so check for them here.
            if ids[position] in request.sampling.stop_token_ids:
                reason = "stop" if position >= request.sampling.min_tokens else None
            if not reason and position == len(ids) - 1:
                reason = ending if ending != "stop" or ids[position] in self._stop_ids else None
            yield delta(self._token(output, position), reason)
            if reason:
                return
        if ending:
            yield delta(None, ending)

    def _handoff(self, output: Any, ending: FinishReason | None) -> Handoff | None:
        params = output.disaggregated_params
        if self._request.type != "context_only" or not ending or params is None:
            return None
        handoff = from_engine(params)
        # A finished answer leaves no KV cache, unless the generation leg has already started or
        # must compute the end of the prompt.
        awaited = self._request.handoff.generation_first or "remote_tail_start" in handoff.other
        left = handoff.request_id is not None and (ending == "length" or awaited)
        return handoff if left else None

    def _token(self, output: Any, position: int) -> Token:
        id, count = output.token_ids[position], self._request.sampling.logprobs
        if count is None:
            return Token(id)
        # The engine has no logprobs for a generation request's first token unless the hand-off
        # carried them.
        scores = output.logprobs or []
        at = position - max(0, len(output.token_ids) - len(scores))
        if at >= 0:
            return _scored(id, scores[at], count)
        handed = first_token(self._request.handoff, count)
        return handed if handed and handed.id == id and position == 0 else Token(id)


def _scored(id: int, scores: Any, count: int) -> Token:
    token = first_token(Handoff(first_tokens=(id,), first_logprobs=(ranked(scores),)), count)
    return token or Token(id)


def _report(request: Request, result: Any, output: Any, num_tokens: int) -> Report:
    """The report for the first `num_tokens` only: the engine may have run past a stop string."""
    sampling = request.sampling
    prompt: list[Token] = []
    if sampling.prompt_logprobs is not None:
        # A row scores the token after it, so the first token has none.
        rows = zip(request.prompt[1:], output.prompt_logprobs or (), strict=False)
        prompt = [_scored(id, scores, sampling.prompt_logprobs) for id, scores in rows]
    metrics = output.request_perf_metrics
    drafts = metrics and metrics.speculative_decoding
    return Report(
        prompt_logprobs=prompt,
        context_logits=_logits(result.context_logits, sampling.return_context_logits),
        generation_logits=_logits(
            output.generation_logits, sampling.return_generation_logits, num_tokens
        ),
        perf_metrics=_perf(metrics) if metrics and sampling.return_perf_metrics else None,
        spec_accepted_tokens=drafts.total_accepted_draft_tokens if drafts else 0,
        spec_draft_tokens=drafts.total_draft_tokens if drafts else 0,
    )


def _logits(tensor: Any, wanted: bool, rows: int | None = None) -> bytes | None:
    return as_float32(tensor[:rows]).data if wanted and tensor is not None else None


def _perf(metrics: Any) -> PerfMetrics:
    timing = metrics.timing_metrics
    names = (field.name for field in fields(PerfMetrics) if field.name != "kv_cache_size")
    times = {name: getattr(timing, name).total_seconds() for name in names}
    return PerfMetrics(kv_cache_size=timing.kv_cache_size, **times)
