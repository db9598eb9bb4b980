"""A listener that keeps the plainest possible copy of a worker's cache."""

from disagg_server.common.core.kv_events import Cleared, Removed
from disagg_server.proxy.kv_events.intervals import Intervals
from tests.support.waiting import until

FAST = Intervals(
    busy=0.002, idle=0.01, quiet=0.05, rare=0.2, read=2, connect=2, replay=5, replay_silence=0.3
)


class Mirror:
    def __init__(self):
        self.events = []
        self.gaps = 0
        self.states = []
        self._blocks = {}  # label: (parent, tokens, adapter, salt)

    def apply(self, event):
        self.events.append(event)
        if isinstance(event, Cleared):
            self._blocks.clear()
        elif isinstance(event, Removed):
            for label in event.labels:
                self._blocks.pop(label, None)
        elif event.parent is None or event.parent in self._blocks:
            parent = event.parent
            scope = (event.adapter, event.salt) if parent is None else self._blocks[parent][2:]
            for label, tokens in zip(event.labels, event.blocks, strict=True):
                self._blocks[label] = (parent, list(tokens), *scope)
                parent = label

    def gap(self, reason):
        self.gaps += 1

    def connected(self, live):
        self.states.append(live)

    @property
    def labels(self):
        return set(self._blocks)

    @property
    def clears(self):
        return self.events.count(Cleared())

    def match(self, prompt, adapter=None, salt=None):
        """How many of the prompt's leading tokens the worker is believed to hold."""
        children = {}
        for label, (parent, tokens, *scope) in self._blocks.items():
            if scope == [adapter, salt]:
                children.setdefault(parent, []).append((label, tokens))
        at, parent = 0, None
        while True:
            for label, tokens in children.get(parent, []):
                if prompt[at : at + len(tokens)] == tokens:
                    at, parent = at + len(tokens), label
                    break
            else:
                return at

    async def holds(self, *labels):
        await until(lambda: self.labels == set(labels), lambda: (self.labels, self.events[-5:]))
