import json
import os
import re
import signal
import socket
import subprocess
from collections import Counter

import httpx
import pytest
import trustme

from disagg_server.launcher.child import GRACE_SECONDS
from tests.support.fake_trtllm import Fake
from tests.support.waiting import until_sync

SIM = {"port": 0, "engine": "sim", "sim": {"decode_tokens_per_second": 5000}}


def get(url):
    return httpx.get(url, trust_env=False)


def test_once_shows_the_workers_own_counters(up):
    launcher = up(None, "--engine", "sim", "--port", "0", "--once")
    assert launcher.finish() == 0, launcher.stderr
    out = launcher.stdout
    assert re.search(r"^> .+\n\n.*\w", out, re.M), "no answer"
    computed = re.search(r"^context-0: computed ([1-9]\d*) prompt tokens", out, re.M)[1]
    received = f"received the KV cache of {computed} prompt tokens, computed 0 prompt tokens"
    assert f"generation-0: {received}" in out
    assert "simulated" in out


def test_a_config_with_a_cluster_store_runs_too(up):
    launcher = up(SIM | {"disagg_cluster": {"cluster_uri": "http://localhost:8000"}}, "--once")
    assert launcher.finish() == 0, launcher.stderr
    assert "generation-0: received the KV cache" in launcher.stdout


def test_an_aggregated_cluster_has_no_context_worker(up):
    launcher = up(SIM | {"context_servers": {"num_instances": 0}}, "--once")
    assert launcher.finish() == 0, launcher.stderr
    assert re.search(r"^generation-0: .*computed [1-9]\d* prompt tokens", launcher.stdout, re.M)
    assert "context-0" not in launcher.stdout


def test_it_serves_until_interrupted(up):
    launcher = up(SIM | {"port": 1, "served_model_name": "it's mine"}, "--port", "0")
    url = launcher.ready()
    assert get(f"{url}/health").status_code == 200
    assert len(launcher.children()) == 3

    curl = re.search(r"curl .*", launcher.stdout)[0]
    reply = json.loads(subprocess.check_output(f"{curl} -sS --noproxy '*'", shell=True))
    assert reply["model"] == "it's mine"
    assert reply["choices"][0]["message"]["content"]

    # The cluster has a key of its own, so a hand-off that the proxy did not sign is refused.
    (context, _), (generation, _) = launcher.find("context-0"), launcher.find("generation-0")
    request = {"model": "it's mine", "prompt": "a b c", "max_tokens": 4}
    with httpx.Client(trust_env=False) as client:
        body = request | {"disaggregated_params": {"request_type": "context_only"}}
        choice = client.post(f"{context}/v1/completions", json=body).json()["choices"][0]
        handoff = choice["disaggregated_params"] | {"request_type": "generation_only"}
        body = request | {"disaggregated_params": handoff}
        unsigned = client.post(f"{generation}/v1/completions", json=body)
    assert unsigned.status_code == 400
    assert re.search("sign|auth", unsigned.text)

    launcher.process.send_signal(signal.SIGINT)
    assert launcher.finish() == 0


def test_a_mixed_worker_is_one_process(up):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"127.0.0.1:{free.getsockname()[1]}"
    launcher = up(SIM | {"urls": [url]}, "--demo")
    launcher.ready()
    assert len(launcher.children()) == 2
    assert get(f"http://{url}/stats").json()["handoffs_claimed"] == 1
    launcher.process.send_signal(signal.SIGHUP)
    assert launcher.finish() == 0


def test_a_worker_that_will_not_stop_is_killed(up):
    launcher = up(SIM)
    launcher.ready()
    os.kill(launcher.find("context-0")[1], signal.SIGSTOP)
    launcher.process.terminate()
    assert launcher.finish() == 0


def test_killing_the_launcher_stops_the_cluster(up):
    launcher = up(SIM)
    launcher.ready()
    launcher.process.kill()
    until_sync(lambda: not launcher.children())
    assert launcher.finish() == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_it_while_it_starts(up, number):
    launcher = up(SIM)
    until_sync(lambda: len(launcher.children()) == 2)
    launcher.process.send_signal(number)
    assert launcher.process.wait(timeout=60) == (0 if number == signal.SIGTERM else -number)
    until_sync(lambda: not launcher.children())


def test_it_outlives_a_worker_but_not_the_proxy(up):
    launcher = up(SIM)
    url = launcher.ready()
    os.kill(launcher.find("generation-0")[1], signal.SIGKILL)
    until_sync(lambda: "generation-0 was killed by signal 9" in launcher.stderr)
    assert "No generation worker is left" in launcher.stderr
    assert get(f"{url}/version").status_code == 200
    assert len(launcher.children()) == 2

    os.kill(launcher.find("proxy")[1], signal.SIGKILL)
    assert launcher.finish() == 1
    assert "Error: the proxy was killed by signal 9" in launcher.stderr


def test_a_worker_that_fails_to_start_stops_the_rest(up):
    broken = {"sim": {"decode_tokens_per_second": "fast"}}
    launcher = up({"port": 0, "engine": "sim", "generation_servers": broken})
    assert launcher.finish() == 1
    assert re.search(r"^\[generation-0\] .*decode_tokens_per_second", launcher.stderr, re.M)
    assert "Error: generation-0 exited with status 1 before" in launcher.stderr


def test_a_worker_killed_while_it_starts_points_to_memory(up, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, sys\nif 'serve' in sys.orig_argv: os.kill(os.getpid(), 9)"
    )
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    launcher = up(SIM)
    assert launcher.finish() == 1
    assert re.search("killed by signal 9 before .* when memory runs out", launcher.stderr)


def test_workers_that_take_too_long_are_named(up):
    launcher = up(SIM | {"proxy": {"server_start_timeout": 0.01}})
    assert launcher.finish() == 1
    assert "Error: not ready after 0.01 s: context-0, generation-0" in launcher.stderr


def test_a_port_in_use_starts_nothing(up):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        launcher = up(SIM, "--port", str(port))
        assert launcher.finish() == 1
    assert launcher.stderr.startswith(f"Error: the proxy cannot listen on localhost:{port}: ")


def test_the_demo_works_behind_a_key_and_tls_and_stops_promptly(up, tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("example.test").private_key_and_cert_chain_pem.write_to_path(pem)
    launcher = up(SIM | {"proxy": {"api_keys": ["hush"], "tls_cert_file": str(pem)}}, "--demo")
    url = launcher.ready().replace("http:", "https:")
    assert f"Ready at {url}" in launcher.stdout
    assert f"status page:\n  {url}/\n" in launcher.stdout
    assert "hush" not in launcher.stdout + launcher.stderr
    with httpx.Client(trust_env=False, verify=False) as idle:
        assert idle.get(f"{url}/health").status_code == 200
        assert idle.get(f"{url}/").status_code == 200
        assert idle.get(f"{url}/v1/models").status_code == 401
        launcher.process.terminate()
        launcher.process.wait(GRACE_SECONDS - 0.2)  # so nothing had to be killed
    assert launcher.finish() == 0


def test_trtllm_workers_get_their_gpus_and_arguments(up, tmp_path, monkeypatch):
    fake = Fake(tmp_path)
    fake.script(healthy=False)
    for name, value in {**fake.env, "CUDA_VISIBLE_DEVICES": "4,5,6,7"}.items():
        monkeypatch.setenv(name, value)
    context = {"tensor_parallel_size": 2, "cache_transceiver_config": {"backend": "UCX"}}
    config = {"model": "org/m", "port": 0, "context_servers": context}
    launcher = up(config | {"generation_servers": {"max_batch_size": 9}}, "--once")

    def probes():
        return Counter(call["port"] for call in fake.calls("health"))

    # Their addresses are known, and they are asked again and again while their models load.
    until_sync(lambda: sum(count > 1 for count in probes().values()) == 2)
    assert " is at " not in launcher.stderr
    fake.script()
    assert launcher.finish() == 0, launcher.stderr
    assert "Rayleigh." in launcher.stdout
    assert "(engine trtllm on GPU 4,5," in launcher.stderr
    calls = {call["flags"]["server_role"]: call for call in fake.calls("serve")}
    first, second = calls["context"], calls["generation"]
    assert (first["gpus"], first["flags"]["tensor_parallel_size"]) == ("4,5", 2)
    assert (second["gpus"], second["flags"]["max_batch_size"]) == ("6", 9)
    key = {"internal_request_auth_key": second["yaml"]["internal_request_auth_key"]}
    transceiver = {"backend": "DEFAULT", "kv_transfer_timeout_ms": 60_000}
    assert second["yaml"] == {"cache_transceiver_config": transceiver} | key
    assert first["yaml"] == key | {
        "cache_transceiver_config": transceiver | {"backend": "UCX"},
        "disable_overlap_scheduler": True,
    }
