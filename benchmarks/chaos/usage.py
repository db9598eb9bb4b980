"""Adds up the usage that clients see, to hold it against the proxy's counters for each tenant."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.outcome import Outcome

# Each tenant's key is its name.
STAYING, LEAVING, POISONING = ("even", "odd"), "leaving", "poisoning"
MONITOR_KEY = "monitor"
SETTINGS = {
    "monitor_key": MONITOR_KEY,
    "tenants": {name: {"api_keys": [name]} for name in (*STAYING, LEAVING, POISONING)},
}
_KINDS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


class Tally:
    """For each tenant, the least and the most that the proxy may have counted."""

    def __init__(self) -> None:
        self.seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._unseen: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, tenant: str, got: Outcome | None, wanted: Outcome) -> None:
        """A request that ended without its usage may count for up to one whole answer."""
        if got is not None and got.usage is not None:
            prompt, output, _, cached = got.usage
            self.seen[tenant].update(dict(zip(_KINDS, (1, prompt, cached, output), strict=True)))
        elif got is not None and got.status not in (0, 200):
            self.seen[tenant]["requests"] += 1
        else:
            assert wanted.usage is not None
            prompt, output, *_ = wanted.usage
            self._unseen[tenant].update(dict(zip(_KINDS, (1, prompt, prompt, output), strict=True)))

    def mismatches(self, metrics: str) -> Iterator[str]:
        counted: Counter[tuple[str, str]] = Counter()
        for family in text_string_to_metric_families(metrics):
            for sample in family.samples:
                if tenant := sample.labels.get("tenant"):
                    counted[tenant, family.name.removeprefix("disagg_tenant_")] += int(sample.value)
        for tenant in (*STAYING, LEAVING):
            for kind in _KINDS:
                found, least = counted[tenant, kind], self.seen[tenant][kind]
                if not least <= found <= least + (unseen := self._unseen[tenant][kind]):
                    yield f"{tenant} has {found} {kind}; clients saw {least}, and missed {unseen}"
