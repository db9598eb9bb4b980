"""The proof that each request made exactly one hand-off."""

from collections import Counter
from collections.abc import Hashable

from benchmarks.failures import Failed


class Ledger:
    """Shared by the context and generation workers of one proxy.

    Like real workers, ours answer 200 to a request whose hand-off is missing or spent, so a
    proxy that cut that corner would look fast. Only these counts give it away.
    """

    def __init__(self) -> None:
        self._held: dict[Hashable, Hashable] = {}
        self._counts: Counter[str] = Counter()

    def issue(self, handoff: Hashable, prompt: Hashable) -> None:
        self._counts["issued"] += 1
        self._held[handoff] = prompt

    def claim(self, handoff: Hashable | None, prompt: Hashable) -> None:
        if handoff is None:
            outcome = "skipped"
        elif handoff not in self._held:
            outcome = "reused or made up"
        elif self._held.pop(handoff) != prompt:
            outcome = "used for another prompt"
        else:
            outcome = "claimed"
        self._counts[outcome] += 1

    def clear(self) -> None:
        self._held.clear()
        self._counts.clear()

    def audit(self, requests: int, *, single_hop: bool = False) -> None:
        """Check the counts against the number of answers that the client got, and start afresh."""
        found = self._counts.copy()
        self.clear()
        due = (
            Counter(skipped=requests) if single_hop else Counter(issued=requests, claimed=requests)
        )
        if found != due:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in found.items())
            raise Failed(f"hand-offs of {requests} requests: {counts or 'none'}")
