"""The responses to a GenerateRequest: incremental chunks, then each sequence in full."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from smg_grpc_proto import trtllm_service_pb2 as pb

from disagg_server.worker.engine import Report, Token
from disagg_server.worker.frontends.grpc.parse import Message, ParsedRequest
from disagg_server.worker.frontends.text import TextDelta


class Reply:
    """Collects one request's tokens, and builds its chunk and complete messages."""

    def __init__(self, request_id: str, parsed: ParsedRequest) -> None:
        self._request_id = request_id
        self._prompt_tokens = len(parsed.requests[0].prompt)
        self._include_stop = parsed.text.include_stop
        self._tokens: defaultdict[int, list[Token]] = defaultdict(list)
        self._endings: dict[int, TextDelta] = {}

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self._tokens.values()))

    def add(self, index: int, delta: TextDelta) -> bool:
        """Record a delta, and return whether it added a token to the sequence."""
        if delta.finish_reason:
            self._endings[index] = delta
        if delta.token is None or (delta.is_stop_token and not self._include_stop):
            return False
        self._tokens[index].append(delta.token)
        return True

    def chunk(self, index: int, delta: TextDelta) -> Message:
        token = self._tokens[index][-1]
        chunk = pb.GenerateStreamChunk(
            token_ids=[token.id], logprobs=_logprobs([token]), **self._counts(index, delta)
        )
        return pb.GenerateResponse(request_id=self._request_id, chunk=chunk)

    def completes(self) -> Iterator[Message]:
        for index, delta in sorted(self._endings.items()):
            tokens, stop = self._tokens[index], delta.stop_reason
            report = delta.report() if delta.report else Report()
            complete = pb.GenerateComplete(
                output_token_ids=[token.id for token in tokens],
                finish_reason=delta.finish_reason,
                matched_stop_str=stop if isinstance(stop, str) else None,
                matched_token_id=stop if isinstance(stop, int) else None,
                logprobs=_logprobs(tokens),
                prompt_logprobs=_logprobs(report.prompt_logprobs),
                perf_metrics=report.perf_metrics and asdict(report.perf_metrics),
                context_logits=report.context_logits,
                generation_logits=report.generation_logits,
                spec_accepted_tokens=report.spec_accepted_tokens,
                spec_draft_tokens=report.spec_draft_tokens,
                **self._counts(index, delta),
            )
            yield pb.GenerateResponse(request_id=self._request_id, complete=complete)

    def _counts(self, index: int, delta: TextDelta) -> dict[str, int]:
        return {
            "sequence_index": index,
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": len(self._tokens[index]),
            "cached_tokens": delta.cached_tokens,
        }


def _logprobs(tokens: Sequence[Token]) -> list[Message]:
    return [
        pb.TokenLogprob(
            token_id=token.id,
            logprob=token.logprobs.logprob,
            top_logprobs=[pb.TopLogprob(token_id=id, logprob=p) for id, p in token.logprobs.top],
        )
        for token in tokens
        if token.logprobs
    ]
