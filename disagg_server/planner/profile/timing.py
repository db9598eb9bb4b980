"""From timed answers to the points of a profile."""

from collections.abc import Sequence
from statistics import fmean, median

from disagg_server.planner.profile.client import Answer
from disagg_server.planner.profile.model import DecodePoint, PrefillPoint

_LEAST_SECONDS = 1e-6
_LEAST_STEPS = 8


def first_token_seconds(answer: Answer) -> float:
    return max(answer.ticks[0].at - answer.sent_at, _LEAST_SECONDS)


def prefill_point(alone: Sequence[Answer], together: Sequence[Answer]) -> PrefillPoint:
    seconds = median(map(first_token_seconds, alone))
    tokens = round(fmean(answer.prompt_tokens for answer in alone))
    span = max(each.ticks[0].at for each in together) - min(each.sent_at for each in together)
    rate = sum(answer.prompt_tokens for answer in together) / max(span, _LEAST_SECONDS)
    return PrefillPoint(
        prompt_tokens=tokens,
        first_token_seconds=_rounded(seconds),
        tokens_per_second=_rounded(rate),
    )


def decode_point(prompt_tokens: int, answers: Sequence[Answer]) -> DecodePoint | None:
    """From the time in which the most answers ran side by side, with no prefill between steps.

    Answers that began only as another ended do not count: the worker had queued them.
    None if that time was too short to tell.
    """
    end = min(answer.ticks[-1].at for answer in answers)
    running = [answer for answer in answers if answer.ticks[:3][-1].at <= end]
    start = max((answer.ticks[0].at for answer in running), default=end)
    seconds, steps, contexts = 0.0, 0, []
    for answer in running:
        if len(ticks := [tick for tick in answer.ticks if start <= tick.at <= end]) > 1:
            seconds += ticks[-1].at - ticks[0].at
            steps += ticks[-1].tokens - ticks[0].tokens
            contexts.append(answer.prompt_tokens + (ticks[0].tokens + ticks[-1].tokens) / 2)
    if not running or steps < _LEAST_STEPS * len(running):
        return None
    gap = max(seconds / steps, _LEAST_SECONDS)
    return DecodePoint(
        prompt_tokens=prompt_tokens,
        context_tokens=round(fmean(contexts)),
        concurrency=len(running),
        inter_token_seconds=_rounded(gap),
        tokens_per_second=_rounded(len(running) / gap),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
