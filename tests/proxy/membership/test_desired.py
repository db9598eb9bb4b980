"""Which workers stay when a reload or a discovery source replaces them."""

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.registry.members import Member
from disagg_server.proxy.membership.desired import DesiredWorkers
from disagg_server.proxy.membership.messages import Edit


def url(letter):
    return f"http://{letter}:1"


class Source:
    replaces_static = True


class Pool:
    """The desired generation workers, each named by a letter. All of the first have joined."""

    def __init__(self, letters, minimal=1):
        self.minimal, self.now, self.source = minimal, 0, Source()
        self.desired = DesiredWorkers(self.config(letters))
        self.joined = {(url("p"), "context")}
        self.join(letters)

    def config(self, letters):
        least = {"generation_servers": self.minimal}
        data = {
            "context_servers": {"urls": [url("p")]},
            "generation_servers": {"urls": list(map(url, letters))},
            "disagg_cluster": {"cluster_uri": url("proxy"), "minimal_instances": least},
        }
        return parse_config(data, {}).config

    def serving(self, reloaded=False):
        self.joined &= self.desired.update(self.joined, self.now, reloaded).keys()
        return "".join(sorted(key[0][7] for key in self.joined if key[1] == "generation"))

    def join(self, letters):
        self.joined |= {(url(letter), "generation") for letter in letters}
        return self.serving()

    def reload(self, letters):
        self.desired.load(self.config(letters))
        return self.serving(reloaded=True)

    def discover(self, letters):
        members = {Member(url(letter), "generation") for letter in letters}
        self.desired.report(self.source, frozenset({Member(url("p"), "context"), *members}))
        return self.serving()

    def wait(self, seconds):
        self.now += int(seconds)
        return self.serving()

    def drain(self, letter, action="drain"):
        self.desired.edit(Edit(action, url(letter), "generation"))
        return self.serving()

    def remove(self, letter):
        return self.drain(letter, "remove")

    def add(self, letter):
        return self.drain(letter, "add")


# The first list, then each step with the workers that have joined and are wanted after it.
STORIES = {
    "replacement": "a; reload b = a; wait 9999 = a; join b = b",
    "all the new ones are awaited": "ab; reload cd = ab; join c = abc; join d = cd",
    "partial replacement": "ab; reload bc = ab; join c = bc",
    "removal": "ab; reload b = b",
    "removal of all": "a; reload  = ",
    "removal while an earlier newcomer is down": "ab; reload abc = ab; reload bc = b",
    "removal of the last that has joined": "a; reload ab = a; reload b = a; join b = b",
    "the same file again": "ab; reload bc = ab; reload bc = ab; join c = bc",
    "a corrected url": "ab; reload bc = ab; reload bd = ab; join d = bd",
    "a newcomer is given up": "ab; reload bc = ab; reload b = b",
    "undone": "a; reload b = a; reload a = a; wait 9999 = a; reload ab = a; join b = ab",
    "removal during a replacement": "abc; reload bcd = abc; reload cd = ac; join d = cd",
    "an old worker is removed": "a; reload b = a; remove a = ",
    "an old worker is drained": "ab; reload bc = ab; drain a = b",
    "an old worker was drained": "ab; drain a = ab; reload bc = b",
    "an old worker is added back": "a; reload b = a; add a = a; join b = ab",
    "a newcomer is removed": "ab; reload bc = ab; remove c = b",
    "removal by the admin never waits": "a; reload ab = a; remove a = ",
    "discovery replaces the lists": "a; discover b = a; join b = b",
    "discovery in two steps": "a; discover ab = a; discover b = a; join b = b",
    "discovery waits briefly": "a; discover b = a; wait 4 = a; wait 1 = ",
    "discovery leaves enough": "ab; discover bc = b",
    "discovery drops the last": "a; discover  = ",
}
WITH_TWO_NEEDED = {
    "removal below the minimum": "ab; reload b = b",
    "a reload keeps the minimum": "ab; reload abc = ab; reload bc = ab; join c = bc",
    "discovery keeps the minimum": "ab; discover bc = ab; join c = bc",
}


@pytest.mark.parametrize("name", STORIES | WITH_TWO_NEEDED)
def test_who_stays(name):
    first, *steps = (STORIES | WITH_TWO_NEEDED)[name].split("; ")
    pool = Pool(first, minimal=2 if name in WITH_TWO_NEEDED else 1)
    for step in steps:
        action, argument, _, expected = step.split(" ")
        assert getattr(pool, action)(argument) == expected, step
