"""What the serving processes report of one pool's load, about once a second."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from statistics import fmean
from typing import NamedTuple

from disagg_server.common.core.roles import Role


class Sample(NamedTuple):
    """The load in one interval. A request counts once for each answer that it asks for."""

    seconds: float
    arrivals: int = 0  # also those that were refused, or are still waiting
    prefills: int = 0  # that ended, or were skipped
    prefilled_tokens: int = 0  # without the cached ones
    busy_seconds: float = 0.0  # in which a context rank had a prompt, summed over the ranks
    answers: int = 0  # that ended
    output_tokens: int = 0
    decode_seconds: float = 0.0  # of those answers, with their wait for a place in a batch
    # The rest is as of the interval's end.
    waiting: int = 0  # requests whose prefill has not ended
    decoding: int = 0
    context_ranks: int = 0
    generation_ranks: int = 0
    batch_size: float = inf  # of a generation rank, if known


class Report(NamedTuple):
    """A `Sample`, and what is known of each worker. Workers are named by their urls."""

    sample: Sample
    ranks: Mapping[tuple[str, Role], int]  # of the workers that get traffic
    cache_hits: Mapping[str, int] = {}  # in tokens
    cache_sizes: Mapping[str, int] = {}  # in tokens, of the workers that had hits


def merged(reports: Sequence[Report]) -> Report:
    """One report from those of all processes. Each sees every process's prompts on the workers."""
    samples = [each.sample for each in reports]
    total = Sample(*map(sum, zip(*samples, strict=True)))
    sample = total._replace(
        seconds=fmean(each.seconds for each in samples),
        busy_seconds=total.busy_seconds / len(samples),
        context_ranks=samples[0].context_ranks,
        generation_ranks=samples[0].generation_ranks,
        batch_size=min(each.batch_size for each in samples),
    )
    hits: Counter[str] = Counter()
    sizes: dict[str, int] = {}
    for each in reports:
        hits.update(each.cache_hits)
        sizes |= each.cache_sizes
    return Report(sample, reports[0].ranks, hits, sizes)


def scaled(report: Report, times: int) -> Report:
    """The load of this many replicas, if each has as much as the one that reports."""
    sample = report.sample
    whole = Sample._make(times * figure for figure in sample)._replace(
        seconds=sample.seconds,
        busy_seconds=min(times * sample.busy_seconds, sample.context_ranks * sample.seconds),
        context_ranks=sample.context_ranks,
        generation_ranks=sample.generation_ranks,
        batch_size=sample.batch_size,
    )
    return report._replace(sample=whole)
