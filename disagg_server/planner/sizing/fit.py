"""The `sim` settings under which a simulated worker would give a profile."""

from collections.abc import Sequence
from itertools import combinations

from disagg_server.planner.profile.model import Profile

_NEGLIGIBLE = 0.05  # of the time, at every point


def sim_settings(profile: Profile) -> dict[str, float]:
    found: dict[str, float] = {}
    if prefill := profile.prefill:
        terms = [(each.prompt_tokens, 1, each.prompt_tokens**2 / 2) for each in prefill]
        token, _, pair = _fit(terms, [each.first_token_seconds for each in prefill])
        found["prefill_tokens_per_second"] = 1 / token
        if pair:
            found["prefill_doubles_at"] = token / pair
    if decode := profile.decode:
        terms = [(1, at.concurrency - 1, at.concurrency * at.context_tokens) for at in decode]
        step, sequence, token = _fit(terms, [each.inter_token_seconds for each in decode])
        found["decode_tokens_per_second"] = 1 / step
        if sequence:
            found["decode_doubles_at"] = step / sequence
        if token:
            found["decode_doubles_at_tokens"] = step / token
    return {key: float(f"{value:.4g}") for key, value in found.items()}


def _fit(terms: Sequence[Sequence[float]], times: Sequence[float]) -> list[float]:
    """The terms' weights, by least relative squares. Only the first is never 0."""
    rows = [[term / time for term in row] for row, time in zip(terms, times, strict=True)]
    columns = list(zip(*rows, strict=True))
    fits = []
    for count in range(len(columns)):
        for others in combinations(range(1, len(columns)), count):
            used = (0, *others)
            weights = dict(zip(used, _solve([columns[n] for n in used]), strict=True))
            if weights[0] > 0 and all(weights[n] * max(columns[n]) > _NEGLIGIBLE for n in others):
                every = [weights.get(n, 0.0) for n in range(len(columns))]
                fits.append((sum((_dot(row, every) - 1) ** 2 for row in rows), every))
    return min(fits)[1]


def _solve(columns: Sequence[Sequence[float]]) -> list[float]:
    """Least-squares weights that bring each row's sum to 1. All 0 if the system is singular."""
    system = [[*(_dot(left, right) for right in columns), sum(left)] for left in columns]
    for n, column in enumerate(columns):
        if system[n][n] <= 1e-9 * _dot(column, column):
            return [0.0] * len(columns)
        pivot = [value / system[n][n] for value in system[n]]
        system = [[a - row[n] * b for a, b in zip(row, pivot, strict=True)] for row in system]
        system[n] = pivot
    return [row[-1] for row in system]


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))
