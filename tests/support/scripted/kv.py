"""What passes between the workers of a fleet, behind the proxy's back."""

import asyncio


class Kv:
    def __init__(self):
        self.held = {}  # a prompt's token ids, by the id of its hand-off
        self.claimed = []
        self.released = []
        self.misuses = []  # requests that a real engine would have answered wrongly, or died of
        self._events = {}

    def asked_for(self, handoff_id):
        """Set once the generation worker has arrived, where the legs run at once."""
        return self._events.setdefault(("asked", handoff_id), asyncio.Event())

    def sent(self, handoff_id):
        return self._events.setdefault(("sent", handoff_id), asyncio.Event())
