"""Routing plugins as a user would write them: they import nothing of ours."""

import math
from collections import Counter

SEEN = []  # what `Recorder` was shown
DENIED = set()  # the urls that `Deny` leaves out


class Named:
    """Keeps the workers whose urls the request's header lists."""

    headers = ("X-Workers",)

    def keep(self, request, workers):
        return (each for each in workers if each.url in request.headers["X-Workers"].split())


class Deny:
    def keep(self, request, workers):
        return [each for each in workers if each.url not in DENIED]


class Recorder:
    def __init__(self, headers=()):
        self.headers = headers

    def keep(self, request, workers):
        SEEN.append((request, workers))
        return workers


class Prefer:
    def __init__(self, url):
        self.url = url

    def costs(self, request, workers):
        return [each.url != self.url for each in workers]


class Sticky:
    """Sends a user to the worker that has served them most, as its hooks have counted."""

    headers = ("x-user",)

    def __init__(self):
        self.served = Counter()

    def costs(self, request, workers):
        return [-self.served[request.headers.get("x-user"), each.url] for each in workers]

    def on_released(self, request, worker):
        self.served[request.headers.get("x-user"), worker.url] += 1


def _change_a_worker(request, workers):
    workers[0].requests_in_flight = -1


def _change_the_headers(request, workers):
    request.headers["x"] = "y"


FAULTS = {
    "raises": lambda request, workers: 1 / 0,
    "nothing": lambda request, workers: None,
    "text": lambda request, workers: ["1"] * len(workers),
    "too many": lambda request, workers: [1] * (len(workers) + 1),
    "nan": lambda request, workers: [math.nan] * len(workers),
    "urls": lambda request, workers: [each.url for each in workers],
    "made up": lambda request, workers: [*workers, type(workers[0])(url="http://other:1")],
    "changes a worker": _change_a_worker,
    "changes the headers": _change_the_headers,
}


class Faulty:
    """Misbehaves for requests with an `x-fault` header."""

    headers = ("x-fault",)

    def keep(self, request, workers):
        fault = FAULTS.get(request.headers.get("x-fault"))
        return fault(request, workers) if fault else workers

    def costs(self, request, workers):
        fault = FAULTS.get(request.headers.get("x-fault"))
        return fault(request, workers) if fault else [0] * len(workers)

    def on_assigned(self, request, worker):
        if request.headers.get("x-fault") == "hook":
            raise RuntimeError("the hook is broken")


class Async:
    async def keep(self, request, workers):
        return workers


class OneArgument:
    def keep(self, workers):
        return workers
