"""Finds a rule's best split and settings, by hill climbing.

A capacity takes about ten replays to find. So variants are compared in one replay each, at a load
that the best so far just fails, by how near they come to the targets.
"""

import math
from collections.abc import Callable, Iterator

from benchmarks.routing.rules import CHOICES, TARGETS, WORKERS, Rule
from disagg_server.planner.trace.model import Trace

_STEP = 1.05


def worst_ratio(trace: Trace, cache_tokens: int, rule: Rule, load: int) -> float:
    return TARGETS.worst_ratio(rule.simulator(trace, cache_tokens, load).replay(load))


def tune(ratio: Callable[[Rule, int], float], rule: Rule, load: int) -> tuple[Rule, int]:
    """The best variant of `rule`, and the highest load that one has met, or else 0.

    It starts from `load`. `ratio` is `worst_ratio`, for one trace and size of cache.
    """
    met = 0
    while True:
        while (least := ratio(rule, load)) <= 1:
            met, load = load, math.ceil(load * _STEP)
        start = rule
        for axis in ("split", *CHOICES.get(rule.name, ())):
            for variant in _variants(rule, axis):
                if (found := ratio(variant, load)) < least:
                    rule, least = variant, found
        if rule == start:
            return rule, met


def _variants(rule: Rule, axis: str) -> Iterator[Rule]:
    if axis != "split":
        for value in CHOICES[rule.name][axis]:
            yield rule._replace(settings={**rule.settings, axis: value})
    elif count := rule.context_workers:
        for other in range(max(count - 2, 1), min(count + 3, WORKERS)):
            yield rule._replace(context_workers=other)
