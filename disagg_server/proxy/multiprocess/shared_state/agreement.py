"""Finds the replicas whose config differs from this one's where it must not. No I/O."""

import logging
from collections.abc import Mapping

from xxhash import xxh3_64_digest

from disagg_server.common.config.models import Config
from disagg_server.proxy.multiprocess.messages import Heartbeat

log = logging.getLogger(__name__)

_ADVICE = {
    "admin_key": "They refuse each other's admin edits. Give all replicas the same key.",
    "urls": "A worker's load and edits are shared only where its address is spelt alike.",
}


class Agreement:
    """Heartbeats carry digests of those settings. Each difference is logged when it appears."""

    def __init__(self, name: str, config: Config) -> None:
        self.differences: tuple[str, ...] = ()
        self._name = name
        self.configure(config)

    def configure(self, config: Config) -> None:
        lists = [sorted(section.urls) for section in (config.context, config.generation)]
        self._urls = xxh3_64_digest(repr(lists).encode())

    def digests(self, key_id: bytes) -> dict[str, bytes]:
        return {"admin_key": key_id, "urls": self._urls}

    def compare(self, key_id: bytes, others: Mapping[str, Heartbeat]) -> None:
        found = []
        for setting, own in self.digests(key_id).items():
            unlike = [name for name in others if others[name].digests.get(setting, own) != own]
            if unlike:
                found.append(
                    f"The replica {self._name} differs in `{setting}` from "
                    f"{', '.join(sorted(unlike))}. {_ADVICE[setting]}"
                )
        for difference in found:
            if difference not in self.differences:
                log.warning("%s", difference)
        self.differences = tuple(found)
