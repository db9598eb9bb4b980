"""For each alert: series that fire it, its labels then, and series that must not fire it.

Values are in promtool's notation, one a minute for an hour. Replica `a` is implied.
"""

from typing import NamedTuple

ON, OFF = "1x60", "0x60"
GOES_OFF = "1x20 0x39"
ONE_BURST = "0x45 500x14"
WORKER = {"role": "generation", "worker": "w"}


class Case(NamedTuple):
    labels: dict
    fires: list
    quiet: list


def series(name, values, **labels):
    return name if name == "up" else f"disagg_{name}", {"instance": "a"} | labels, values


def per_minute(count):
    return f"0+{count}x60"


def requests(ok, bad, status=502, outcome="failed", route="chat"):
    """The bad ones are all on the second replica."""
    labels = {"route": route, "outcome": outcome, "status": status}
    return [
        series("requests_total", per_minute(ok), route="chat", outcome="ok", status=200),
        series("requests_total", per_minute(bad), instance="b", **labels),
    ]


def refusals(count, reason):
    return [*requests(1000, 0), series("refusals_total", per_minute(count), reason=reason)]


def latency(name, limit, above):
    def slow(percent):
        counts = {limit: 100 - percent, above: 100, "+Inf": 100}
        return [series(f"{name}_seconds_bucket", per_minute(n), le=le) for le, n in counts.items()]

    return Case({}, [slow(10)], [slow(2)])


def state(name, values=ON):
    return [series("worker_state", values, instance=i, state=name, **WORKER) for i in "ab"]


def legs(outcome, values):
    return [
        series("worker_legs_total", per_minute(100), outcome="ok", **WORKER),
        series("worker_legs_total", values, outcome=outcome, instance="b", **WORKER),
    ]


def feed(live, up):
    return [series("kv_events_live", live, worker="w"), series("worker_up", up, **WORKER)]


def gaps(count):
    return [series("kv_event_gaps_total", per_minute(count), instance=i, worker="w") for i in "ab"]


def hits(predicted, cached):
    counts = {"prompt": 100, "predicted": predicted, "cached": cached}
    return [series(f"worker_{k}_tokens_total", per_minute(n), **WORKER) for k, n in counts.items()]


def lasting(name):
    return Case({}, [[series(name, per_minute(1))]], [[series(name, "0x48 500x11")]])


CASES = {
    "DisaggNoProxyReady": Case(
        {},
        [[series("ready", GOES_OFF)], [series("ready", "1x20 stale")]],
        [[series("ready", OFF), series("ready", ON, instance="b")]],
    ),
    "DisaggProxyDown": Case(
        {"instance": "a"},
        [[series("up", GOES_OFF), series("build_info", "1x20 stale")]],
        [[series("up", ON), series("build_info", ON), series("up", OFF, instance="no proxy")]],
    ),
    "DisaggErrors": Case(
        {},
        [requests(90, 10), requests(0, 10, 503, "turned_away")],
        [
            requests(99, 1),
            requests(1, 0.2),
            requests(50, 50, 400, "invalid"),
            requests(50, 50, route="relayed"),
        ],
    ),
    "DisaggInternalErrors": Case(
        {"instance": "b"}, [requests(100, 1, 500, "internal_error")], [requests(100, 1, 500)]
    ),
    "DisaggSheddingLoad": Case(
        {},
        [refusals(20, "queue_full")],
        [refusals(5, "queue_full"), refusals(500, "invalid_api_key")],
    ),
    "DisaggSharedStateAway": Case(
        {},
        [[series("shared_state_up", GOES_OFF)], [series("shared_state_up", "0 1 " * 30)]],
        [[series("shared_state_up", ON)], [series("shared_state_up", "1x56 0 1x3")]],
    ),
    "DisaggSharedRecordsSkipped": lasting("shared_state_skipped_records_total"),
    "DisaggLongQueue": latency("queue", "2.5", "5.0"),
    "DisaggSlowFirstToken": latency("first_token", "5.0", "7.5"),
    "DisaggSlowTokens": latency("inter_token", "0.1", "0.25"),
    "DisaggWorkerEjected": Case(
        WORKER, [state("ejected")], [state("draining"), state("ejected", "_x57 1x3")]
    ),
    "DisaggWorkerNotJoining": Case(WORKER, [state("joining")], [state("joining", "_x40 1x20")]),
    "DisaggWorkerFailing": Case(
        WORKER,
        [legs("lost", per_minute(20))],
        [legs("lost", per_minute(5)), legs("refused", per_minute(99)), legs("lost", ONE_BURST)],
    ),
    "DisaggKvTransfersFailing": Case(
        {},
        [legs("kv_transfer", per_minute(2))],
        [legs("kv_transfer", per_minute(0.5)), legs("lost", per_minute(20))],
    ),
    "DisaggStreamsKeepMoving": lasting("resumed_streams_total"),
    "DisaggRetriesDenied": lasting("denied_retries_total"),
    "DisaggKvEventsLost": Case(
        {"worker": "w"},
        [feed(GOES_OFF, ON)],
        [feed(ON, ON), feed(OFF, ON), feed(GOES_OFF, GOES_OFF)],
    ),
    "DisaggKvEventGaps": Case({"worker": "w"}, [gaps(1)], [gaps(0.2)]),
    "DisaggCacheHitsOverestimated": Case(
        {"role": "generation"}, [hits(80, 30)], [hits(80, 70), hits(80, 0), hits(0, 80)]
    ),
}
