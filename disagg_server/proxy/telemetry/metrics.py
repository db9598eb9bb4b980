"""One process's counters and histograms, as plain numbers that add up across processes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Set
from functools import partial
from typing import TypedDict

from disagg_server.common.core.tenant import NO_TENANT
from disagg_server.proxy.telemetry.record import (
    CANCELLED,
    CLIENT_LEFT,
    OK,
    LegRecord,
    RequestRecord,
)

# TensorRT-LLM's bounds, in seconds.
SHORT = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
LONG = (
    *(0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0),
    *(20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0, 1920.0),
)
BOUNDS = {
    **dict.fromkeys(("queue", "prefill", "handoff", "first_token", "inter_token"), SHORT),
    **dict.fromkeys(("context_leg", "generation_leg", "request"), LONG),
}
RELAYED = "relayed"  # the route of all that is not a completion
TENANT_COUNTS = ("requests", "prompt", "cached", "output")
GONE = ""  # stands for the workers that have left
_BATCH = 32


class MetricTotals(TypedDict):
    """A copy of the counters."""

    requests: dict[tuple[str, bool | None, str, int], int]  # by route, stream, outcome and status
    notes: dict[tuple[str, str, str], int]  # by kind, role and reason
    legs: dict[tuple[str, str, str], int]  # by role, worker and outcome
    tokens: dict[tuple[str, str, str], int]  # by role, worker and kind
    output_tokens: int
    model_requests: dict[tuple[str, str, str], int]  # by model, revision and outcome
    model_first_token: dict[tuple[str, str], dict[int | str, float]]  # by model and revision
    # By one of `TENANT_COUNTS`, and then by tenant, model and outcome.
    tenants: dict[str, dict[tuple[str, str, str], int]]
    seconds: dict[str, dict[int | str, float]]  # each histogram's `totals`, by its name


class Histogram:
    """A histogram of durations with fixed buckets, which are not cumulative."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += times
        self._sum += seconds * times

    def totals(self) -> dict[int | str, float]:
        """Each bucket's own count, by its number, and the sum."""
        return {"sum": self._sum} | dict(enumerate(self._counts))


class Metrics:
    """The counters and histograms of one process, updated from each finished request."""

    def __init__(self) -> None:
        self._histograms = {name: Histogram(bounds) for name, bounds in BOUNDS.items()}
        self._requests: defaultdict[tuple[str, bool | None, str, int], int] = defaultdict(int)
        self._notes: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        # The keys of these two start with a role and a worker.
        self._legs: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._tokens: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._answered: list[RequestRecord] = []  # and not yet counted
        self._output_tokens = 0
        self._model_requests: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._model_first_token: defaultdict[tuple[str, str], Histogram] = defaultdict(
            partial(Histogram, BOUNDS["first_token"])
        )
        self._tenants: dict[tuple[str, str, str], list[int]] = {}  # with the `TENANT_COUNTS`

    def add(self, record: RequestRecord) -> None:
        """Answered requests are counted in batches, to keep the counters in the CPU's cache."""
        if record.status != 200:
            self._count(record)  # now, since an abandoned leg may yet change its record
            return
        self._answered.append(record)
        if len(self._answered) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        answered, self._answered = self._answered, []
        for record in answered:
            self._count(record)

    def _count(self, record: RequestRecord) -> None:
        outcome = OK if record.status == 200 else _outcome(record)
        self._requests[record.route, record.stream, outcome, record.status] += 1
        if record.tenant is not NO_TENANT:
            self._add_tenant(record, outcome)
        model = record.model
        if model is not None and record.route is not RELAYED:
            self._model_requests[model, record.revision, outcome] += 1
        if not record.legs and not record.notes:
            return
        histograms, arrived_at = self._histograms, record.arrived_at
        split = None  # the attempts that had a prefill leg. None means all of them
        for note in record.notes:
            self._notes[note.kind, note.role, note.reason] += 1
            if split is None and note.kind in ("skipped_prefill", "unsplit"):
                split = {leg.attempt for leg in record.legs if leg.role == "context"}
        for leg in record.legs:
            self._add_leg(leg, split is None or leg.attempt in split)
        self._output_tokens += record.output_tokens
        if record.legs:
            histograms["queue"].observe(record.legs[0].started_at - arrived_at)
        if record.stream and (first_token_at := record.first_token_at):
            histograms["first_token"].observe(first_token_at - arrived_at)
            self._model_first_token[model or "", record.revision].observe(
                first_token_at - arrived_at
            )
        if outcome is OK:
            histograms["request"].observe(record.ended_at - arrived_at)

    def _add_tenant(self, record: RequestRecord, outcome: str) -> None:
        key = record.tenant.name, record.model or "", outcome
        if (counts := self._tenants.get(key)) is None:
            counts = self._tenants[key] = [0] * len(TENANT_COUNTS)
        counts[0] += 1
        counts[1] += record.prompt_tokens
        counts[2] += record.cached_tokens
        counts[3] += record.output_tokens

    def keep_only(self, workers: Set[str]) -> None:
        """Fold all other workers' counts into `GONE`, so that churn cannot grow the labels."""
        self._flush()
        for counter in (self._legs, self._tokens):
            for role, worker, what in list(counter):
                if worker not in workers and worker != GONE:
                    counter[role, GONE, what] += counter.pop((role, worker, what))

    def totals(self) -> MetricTotals:
        self._flush()
        return {
            "requests": dict(self._requests),
            "notes": dict(self._notes),
            "legs": dict(self._legs),
            "tokens": dict(self._tokens),
            "output_tokens": self._output_tokens,
            "model_requests": dict(self._model_requests),
            "model_first_token": {key: it.totals() for key, it in self._model_first_token.items()},
            "tenants": {
                kind: {key: counts[at] for key, counts in self._tenants.items()}
                for at, kind in enumerate(TENANT_COUNTS)
            },
            "seconds": {name: each.totals() for name, each in self._histograms.items()},
        }

    def _add_leg(self, leg: LegRecord, handed_off: bool) -> None:
        role, worker, histograms = leg.role, leg.worker, self._histograms
        self._legs[role, worker, leg.outcome] += 1
        if prompt := leg.prompt_tokens:
            tokens = self._tokens
            tokens[role, worker, "prompt"] += prompt
            if cached := leg.cached_tokens:
                tokens[role, worker, "cached"] += cached if cached < prompt else prompt
            if leg.predicted:  # as a share, since routing may have had to estimate the length
                tokens[role, worker, "predicted"] += leg.predicted * prompt // leg.estimate
        if first := leg.first_output_at:
            if handed_off:
                histograms["handoff"].observe(first - leg.started_at)
            if (gaps := leg.outputs - 1) > 0 and leg.outcome is OK:
                histograms["inter_token"].observe((leg.ended_at - first) / gaps, gaps)
        if leg.outcome is OK:
            seconds = leg.ended_at - leg.started_at
            if role == "context":
                histograms["prefill"].observe(seconds)
                histograms["context_leg"].observe(seconds)
            else:
                histograms["generation_leg"].observe(seconds)


def notes_by_reason(totals: MetricTotals, kind: str) -> dict[str, int]:
    found: defaultdict[str, int] = defaultdict(int)
    for (each, _, reason), count in totals["notes"].items():
        if each == kind:
            found[reason] += count
    return dict(found)


def _outcome(record: RequestRecord) -> str:
    # Check the legs too, because a worker may itself send status 499 or `internal_error`.
    if record.status == CLIENT_LEFT and not any(leg.outcome == "refused" for leg in record.legs):
        return "client_left"
    if record.code == "internal_error" and not _a_leg_failed_for_good(record):
        return "internal_error"
    if record.status in (408, 429) or record.status >= 500:
        return "failed" if record.legs else "turned_away"
    return "refused_by_worker" if record.legs else "invalid"


def _a_leg_failed_for_good(record: RequestRecord) -> bool:
    failures = sum(leg.outcome not in (OK, CANCELLED) for leg in record.legs)
    return failures > sum(note.kind == "retry" for note in record.notes)
