"""New weights replace the old on real `cpu` workers, in both roles and under load."""

import json
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.end_to_end.proxy_process import proxy_process
from tests.support.harness import Result
from tests.support.tiny_models import write_model
from tests.support.waiting import until_sync
from tests.support.worker_legs import streamed_text
from tests.support.worker_process import cpu, running

BODIES = [
    {"model": "tiny", "prompt": f"prompt {letter}", "max_tokens": 12, "temperature": 0}
    | {"stream": True, "ignore_eos": True}
    for letter in "abcd"
]


def sections(**revisions):
    return {
        name: {"urls": [{"url": pair[i].url, "revision": r} for r, pair in revisions.items()]}
        for i, name in enumerate(("context_servers", "generation_servers"))
    }


def test_a_rollout_of_both_roles_fails_no_request(tmp_path):
    folders = [write_model(tmp_path / f"v{seed}", "f32-untied", seed) for seed in (1, 2)]
    specs = [cpu(folder, "--served_model_name", "tiny") for folder in folders for _ in range(2)]
    with running(tmp_path, *specs) as workers:
        old, new = workers[:2], workers[2:]
        answers = {
            streamed_text(pair[0].post(body)): (number, revision)
            for revision, pair in (("v1", old), ("v2", new))
            for number, body in enumerate(BODIES)
        }
        assert len(answers) == 2 * len(BODIES)
        with proxy_process(tmp_path, None, None, **sections(v1=old)) as (url, process, log):
            served, done = Counter(), threading.Event()

            def load(number):
                with httpx.Client(trust_env=False, timeout=60) as http:
                    while not done.is_set():
                        reply = http.post(url + "/v1/completions", json=BODIES[number])
                        asked, revision = answers[Result(reply).ok().text]
                        assert asked == number
                        served[revision] += 1

            def step(wanted, **config):
                [path] = tmp_path.glob("proxy-*/config.yaml")
                path.write_text(json.dumps({"port": 0, **config}))
                process.send_signal(signal.SIGHUP)
                before = served.copy()
                until_sync(
                    lambda: (
                        all(served[revision] > before[revision] + 10 for revision in wanted)
                        or any(client.done() for client in clients)
                    ),
                    log,
                )

            with ThreadPoolExecutor(len(BODIES)) as threads:
                clients = [threads.submit(load, number) for number in range(len(BODIES))]
                try:
                    both = sections(v1=old, v2=new)
                    step(["v1"], **sections(v1=old))
                    step(["v1", "v2"], **both, proxy={"revision_weights": {"v1": 2, "v2": 1}})
                    step(["v2"], **sections(v2=new))
                    for worker in old:
                        worker.wait_for(requests_active=0, handoffs_held=0)
                        worker.stop()
                    step(["v2"], **sections(v2=new))
                finally:
                    done.set()
                for client in clients:
                    client.result()
            process.send_signal(signal.SIGINT)
