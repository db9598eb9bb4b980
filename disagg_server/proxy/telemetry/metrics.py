"""One process's counters and histograms, as plain numbers that add up across processes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from time import monotonic
from typing import TypedDict

from disagg_server.common.core.tenant import NO_TENANT
from disagg_server.proxy.telemetry.histogram import (
    FIRST_TOKEN,
    INTER_TOKEN,
    LONG,
    SHORT,
    Histogram,
    HistogramTotals,
)
from disagg_server.proxy.telemetry.record import (
    CANCELLED,
    CLIENT_LEFT,
    OK,
    LegRecord,
    RequestRecord,
)

# The histograms, and the bounds that Prometheus gets.
BOUNDS = {
    **dict.fromkeys(("queue", "prefill", "handoff"), SHORT),
    "first_token": FIRST_TOKEN,
    "inter_token": INTER_TOKEN,
    **dict.fromkeys(("context_leg", "generation_leg", "request"), LONG),
}
RELAYED = "relayed"  # the route of all that is not a completion
TOKEN_KINDS = ("prompt", "cached", "output")
GONE = ""  # stands for the workers that have left
_BATCH = 32
# Events carry no time, so a running stream's gaps are timed from one reading to the next, with an
# error of up to one gap. A reading therefore waits for this many gaps, or seconds.
_LEAST_GAPS, _LEAST_SECONDS = 10, 5.0


class MetricTotals(TypedDict):
    """A copy of the counters."""

    requests: dict[tuple[str, bool | None, str, int], int]  # by route, stream, outcome and status
    notes: dict[tuple[str, str, str], int]  # by kind, role and reason
    legs: dict[tuple[str, str, str], int]  # by role, worker and outcome
    tokens: dict[tuple[str, str, str], int]  # by role, worker and kind
    output_tokens: int
    model_requests: dict[tuple[str, str, str], int]  # by model, revision and outcome
    model_first_token: dict[tuple[str, str], HistogramTotals]  # by model and revision
    tenant_requests: dict[tuple[str, str, str], int]  # by tenant, model and outcome
    tenant_tokens: dict[tuple[str, str, str], int]  # by tenant, model and kind
    seconds: dict[str, HistogramTotals]  # by the histogram's name


class Metrics:
    """The counters and histograms of one process.

    A request is counted when it ends. Whenever the totals are read, so is all that has happened
    to the `running` ones, and their records note how far that went.
    """

    def __init__(self, running: Iterable[RequestRecord]) -> None:
        self._running = running
        self._histograms = {name: Histogram() for name in BOUNDS}
        self._requests: defaultdict[tuple[str, bool | None, str, int], int] = defaultdict(int)
        self._notes: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        # The keys of these two start with a role and a worker.
        self._legs: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._tokens: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._answered: list[RequestRecord] = []  # and not yet counted
        self._model_requests: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        self._model_first_token: defaultdict[tuple[str, str], Histogram] = defaultdict(Histogram)
        # Of ended requests. A tenant's are by tenant, model and outcome: requests, `TOKEN_KINDS`.
        self._output_tokens = 0
        self._tenants: dict[tuple[str, str, str], list[int]] = {}
        # As last reported, with the running requests. If a usage has fewer tokens than its stream
        # had events, the counter must not fall, so it stands still until later tokens make that up.
        self._reported_output = 0
        self._reported_tenants = Counter[tuple[str, str, str]]()

    def add(self, record: RequestRecord) -> None:
        """Answered requests are counted in batches, to keep the counters in the CPU's cache."""
        if record.status != 200:
            self._count(record)  # now, since an abandoned leg may yet change its record
            return
        self._answered.append(record)
        if len(self._answered) >= _BATCH:
            self._flush()

    def keep_only(self, workers: Set[str]) -> None:
        """Fold all other workers' counts into `GONE`, so that churn cannot grow the labels."""
        self._flush()
        for counter in (self._legs, self._tokens):
            for role, worker, what in list(counter):
                if worker not in workers and worker != GONE:
                    counter[role, GONE, what] += counter.pop((role, worker, what))

    def totals(self) -> MetricTotals:
        self._flush()
        self._count_running()
        return {
            "requests": dict(self._requests),
            "notes": dict(self._notes),
            "legs": dict(self._legs),
            "tokens": dict(self._tokens),
            "output_tokens": self._reported_output,
            "model_requests": dict(self._model_requests),
            "model_first_token": {key: it.totals() for key, it in self._model_first_token.items()},
            "tenant_requests": {key: counts[0] for key, counts in self._tenants.items()},
            "tenant_tokens": dict(self._reported_tenants),
            "seconds": {name: each.totals() for name, each in self._histograms.items()},
        }

    def _flush(self) -> None:
        answered, self._answered = self._answered, []
        for record in answered:
            self._count(record)

    def _count(self, record: RequestRecord) -> None:
        outcome = outcome_of(record)
        self._requests[record.route, record.stream, outcome, record.status] += 1
        if record.tenant is not NO_TENANT:
            self._add_tenant(record, outcome)
        model = record.model
        if model is not None and record.route is not RELAYED:
            self._model_requests[model, record.revision, outcome] += 1
        if not record.legs and not record.notes:
            return
        self._add_events(record, 0)
        self._output_tokens += record.output_tokens
        if outcome is OK:
            self._histograms["request"].observe(record.ended_at - record.arrived_at)

    def _count_running(self) -> None:
        now, output, tenants = monotonic(), self._output_tokens, Counter[tuple[str, str, str]]()
        for (tenant, model, _), (_, *counts) in self._tenants.items():
            for kind, count in zip(TOKEN_KINDS, counts, strict=True):
                tenants[tenant, model, kind] += count
        for record in self._running:
            if not record.legs:
                continue
            record.update_legs()
            self._add_events(record, now)
            _update_tokens(record)
            output += record.output_tokens
            if record.tenant is not NO_TENANT:
                tenant, model = record.tenant.name, record.model or ""
                tenants[tenant, model, "prompt"] += record.prompt_tokens
                tenants[tenant, model, "cached"] += record.cached_tokens
                tenants[tenant, model, "output"] += record.output_tokens
        self._reported_output = max(self._reported_output, output)
        self._reported_tenants |= tenants

    def _add_tenant(self, record: RequestRecord, outcome: str) -> None:
        key = record.tenant.name, record.model or "", outcome
        if (counts := self._tenants.get(key)) is None:
            counts = self._tenants[key] = [0, 0, 0, 0]
        counts[0] += 1
        counts[1] += record.prompt_tokens
        counts[2] += record.cached_tokens
        counts[3] += record.output_tokens

    def _add_events(self, record: RequestRecord, now: float) -> None:
        """Count what has happened since the last call. `now` is 0 if the request has ended."""
        histograms, arrived_at = self._histograms, record.arrived_at
        split = None  # the attempts that had a prefill leg. None means all of them
        if notes := record.notes:
            for note in notes[record.counted_notes :]:
                self._notes[note.kind, note.role, note.reason] += 1
            record.counted_notes = len(notes)
            if any(note.kind in ("skipped_prefill", "unsplit") for note in notes):
                split = {leg.attempt for leg in record.legs if leg.role == "context"}
        for leg in record.legs:
            if leg.is_counted:
                continue
            if leg.first_output_at:
                self._add_outputs(leg, split is None or leg.attempt in split, now)
            if not now or (leg.ended_at and leg.stream is None):
                self._add_leg(leg)
        if record.legs and not record.is_queue_counted:
            record.is_queue_counted = True
            histograms["queue"].observe(record.legs[0].started_at - arrived_at)
        if record.stream and not record.is_first_token_counted and (at := record.first_token_at):
            record.is_first_token_counted = True
            histograms["first_token"].observe(at - arrived_at)
            self._model_first_token[record.model or "", record.revision].observe(at - arrived_at)

    def _add_outputs(self, leg: LegRecord, handed_off: bool, now: float) -> None:
        counted, since = leg.counted_outputs, leg.counted_until
        if not counted:
            counted, since = 1, leg.first_output_at
            if handed_off:
                self._histograms["handoff"].observe(since - leg.started_at)
        gaps, is_running = leg.outputs - counted, leg.stream is not None
        # A failed leg's end says nothing of when its last output came.
        if gaps > 0 and (is_running or leg.outcome is OK):
            inter_token, until = self._histograms["inter_token"], leg.ended_at or now
            if counted == 1 and (decoding_at := leg.decoding_at):
                # By itself, or a wait in the worker's queue would be spread over all the gaps.
                inter_token.observe(decoding_at - since)
                counted, since, gaps = 2, decoding_at, gaps - 1
            if gaps and (not is_running or gaps >= _LEAST_GAPS or now - since >= _LEAST_SECONDS):
                inter_token.observe((until - since) / gaps, gaps)
                counted, since = counted + gaps, until
        leg.counted_outputs, leg.counted_until = counted, since

    def _add_leg(self, leg: LegRecord) -> None:
        role, worker, histograms = leg.role, leg.worker, self._histograms
        leg.is_counted = True
        self._legs[role, worker, leg.outcome] += 1
        if prompt := leg.prompt_tokens:
            tokens = self._tokens
            tokens[role, worker, "prompt"] += prompt
            if cached := leg.cached_tokens:
                tokens[role, worker, "cached"] += cached if cached < prompt else prompt
            if leg.predicted:  # as a share, since routing may have had to estimate the length
                tokens[role, worker, "predicted"] += leg.predicted * prompt // leg.estimate
        if leg.outcome is OK:
            seconds = leg.ended_at - leg.started_at
            if role == "context":
                histograms["prefill"].observe(seconds)
                histograms["context_leg"].observe(seconds)
            else:
                histograms["generation_leg"].observe(seconds)


def _update_tokens(record: RequestRecord) -> None:
    """Raise a running request's counts to what it will count for, however it ends."""
    if record.is_fanned_out and not record.delivered:
        return
    output, latest = 0, None
    for leg in record.legs:
        if leg.stream is not None:
            output, latest = output + leg.stream.delivered_tokens(), leg.stream
        elif leg.outcome is OK:
            output += leg.outputs
    record.output_tokens = max(record.output_tokens, output)
    # Only the end shows which of several samples counts for their prompt.
    lacks_prompt = record.answers is not None and not (record.prompt_tokens or record.is_fanned_out)
    if output and lacks_prompt and latest is not None:
        prompt, cached = latest.reported_prompt()
        record.prompt_tokens, record.cached_tokens = prompt or 0, cached or 0


def notes_by_reason(totals: MetricTotals, kind: str) -> dict[str, int]:
    found: defaultdict[str, int] = defaultdict(int)
    for (each, _, reason), count in totals["notes"].items():
        if each == kind:
            found[reason] += count
    return dict(found)


def outcome_of(record: RequestRecord) -> str:
    """How a request ended."""
    if record.status == 200:
        return OK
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
