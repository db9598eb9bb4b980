"""What Dynamo's router does with our KV events and load metrics."""

import signal
import time
from collections.abc import Sequence

from benchmarks.outcome import Json
from interop.dynamo_servers import MODEL, Deployment, Server
from interop.namespace import confirm

_BLOCK = 16  # not the default, so that a size that fails to reach the router shows
_CACHE_BLOCKS = 64
# Which decode worker caches each prompt: an order that no blind policy follows.
_HOLDERS = (1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0)
_REPORT = {"extra_fields": ["worker_id", "timing"]}


def _prompt(number: int, blocks: int = 3) -> Json:
    start = 1000 * (number + 1)
    return {"prompt": list(range(start, start + blocks * _BLOCK + 1)), "max_tokens": 2}


def _pinned(request: Json, worker: Server) -> Json:
    return request | {"nvext": {"backend_instance_id": worker.id}}


def _hit_rate(router: Server, request: Json) -> tuple[int, float]:
    """Which worker the router chooses, and how much of the prompt it expects that one to have."""
    found = router.post(request | {"nvext": _REPORT}).raise_for_status().json()["nvext"]
    return found["worker_id"]["decode_worker_id"], found["timing"]["kv_hit_rate"]


def check_routing(deployment: Deployment) -> tuple[Server, list[Server]]:
    """Caches are filled through another frontend, so the router has only our events to go by."""
    flags = ("--kv-block-size", str(_BLOCK))
    cache = {"max_tokens": _CACHE_BLOCKS * _BLOCK}
    prefill = deployment.worker("prefill", "--task", "prefill", *flags)
    flags += ("--task", "decode", "--publish-events-and-metrics")
    workers = [deployment.worker(f"decode-{n}", *flags, kv_cache_config=cache) for n in (0, 1)]
    direct = deployment.frontend("direct", "--router-mode", "direct")
    router = deployment.frontend("router", "--router-mode", "kv", "--migration-limit", "1")
    for worker in (prefill, *workers):
        worker.until_serving()
    for frontend in (direct, router):
        for worker in workers:
            hello = _pinned({"prompt": "Hi", "max_tokens": 2}, worker)
            frontend.until(lambda f=frontend, body=hello: f.post(body).is_success, "it serves")

    for number, holder in enumerate(_HOLDERS):
        direct.choices(_pinned(_prompt(number), workers[holder]))
    wanted = [workers[holder].id for holder in _HOLDERS]
    late = deployment.frontend("late-router", "--router-mode", "kv")
    late.until_answering(MODEL)
    time.sleep(2)  # no route says that a router has caught up
    for frontend, which in ((router, "the KV router"), (late, "a router that started later")):
        found = [_hit_rate(frontend, _prompt(number)) for number in range(len(_HOLDERS))]
        confirm(
            [id for id, _ in found] == wanted and all(rate >= 0.75 for _, rate in found),
            f"{which} sends all {len(wanted)} prompts to the worker that has them",
            (found, wanted),
        )

    direct.choices(_pinned(_prompt(20, _CACHE_BLOCKS), workers[1]))  # it evicts all the rest
    time.sleep(1)
    rates = [_hit_rate(router, _prompt(number))[1] for number in (0, 3)]
    confirm(rates[0] == 0 < rates[1], "it forgets what a worker evicts, and only that", rates)
    return router, workers


def check_load(deployment: Deployment, router: Server, workers: Sequence[Server]) -> None:
    """This frontend routes none of the load, so it can learn of it only from our metrics."""
    strict = deployment.frontend("strict", "--active-decode-blocks-threshold", "0.005")
    strict.until_answering(MODEL)
    hello, long = {"prompt": "Hi", "max_tokens": 2}, {"max_tokens": 4000, "ignore_eos": True}
    with (
        router.streaming(_pinned(_prompt(30, 8) | long, workers[0])),
        router.streaming(_pinned(_prompt(30, 8) | long, workers[1])),
    ):
        strict.until(lambda: strict.post(hello).is_error, "it sheds load")
        busy = strict.post(hello)
    strict.until_answering(MODEL)
    confirm(
        busy.status_code == 529,
        "a frontend turns requests away while our metrics say that all are full, and no longer",
        (busy.status_code, busy.text),
    )


def check_migration(router: Server, workers: Sequence[Server]) -> None:
    request = {"prompt": "Once upon a time", "max_tokens": 300, "ignore_eos": True}
    for worker in workers:
        worker.until_idle()
    with router.streaming(request | {"stream_options": {"include_usage": True}}) as events:
        next(events)
        serving, other = sorted(workers, key=lambda worker: -worker.stats()["requests_active"])
        with other.counting() as there:
            serving.stop(signal.SIGTERM)
            last = list(events)[-1]
    confirm(
        last.get("usage", {}).get("completion_tokens") == 300 and there["tokens_generated"] > 0,
        "a stream that a stopping worker cannot finish moves to the other",
        (last, there),
    )
