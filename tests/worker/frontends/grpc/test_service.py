"""The other RPCs, the ways in which a request is ended, and the life of the process."""

import signal
import socket
import subprocess
import sys

import pytest

from disagg_server import __version__
from tests.support.waiting import until_sync
from tests.support.worker_process import running, sim
from tests.worker.frontends.grpc.client import Client, failure

# Far longer than any test may take.
ENDLESS = {"max_tokens": 1_000_000, "ignore_eos": True}


def test_health_and_facts(plain):
    assert plain.call("HealthCheck").status == "OK"
    model = plain.call("GetModelInfo")
    assert (model.model_id, model.max_seq_len, model.max_input_len) == (
        "demo/model",
        50_000,
        49_999,
    )
    assert (model.max_batch_size, model.vocab_size) == (2048, 2**31 - 1)
    assert "bad_words" in model.supported_features
    assert "lora" not in model.supported_features
    server = plain.call("GetServerInfo")
    assert (server.version, server.backend, server.world_size) == (__version__, "sim", 1)


@pytest.mark.parametrize(
    ("rpc", "status"),
    [
        ("Embed", "UNIMPLEMENTED"),
        ("GetTokenizer", "NOT_FOUND"),
    ],
)
def test_what_it_does_not_have(plain, rpc, status):
    assert failure(lambda: plain.call(rpc))[0] == status


def test_abort_ends_the_call_and_frees_the_engine_and_the_id(narrow):
    call = narrow.start(request_id="a", **ENDLESS)
    assert next(call).request_id == "a"
    assert narrow.call("Abort", request_id="a").success
    assert failure(lambda: list(call)) == ("CANCELLED", "the request was aborted")
    assert not narrow.call("Abort", request_id="a").success
    assert len(narrow.ask(request_id="a", max_tokens=2).ids) == 2


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("leave", ["cancel", "disconnect"])
def test_a_client_that_leaves_aborts_its_request(narrow, leave, n):
    with Client(narrow.worker) as leaving:
        call = leaving.start(sampling={"num_return_sequences": n}, **ENDLESS)
        id = next(call).request_id
        call.cancel() if leave == "cancel" else leaving.channel.close()
        assert len(narrow.ask(max_tokens=2).ids) == 2
    until_sync(lambda: f"'{id}' was aborted" in narrow.worker.log())


def test_a_request_that_has_sent_nothing_yet_is_aborted_too(narrow):
    call = narrow.start(request_id="quiet", streaming=False, **ENDLESS)
    until_sync(lambda: narrow.call("Abort", request_id="quiet").success)
    assert failure(lambda: list(call))[0] == "CANCELLED"
    assert len(narrow.ask(max_tokens=2).ids) == 2


def test_a_repeated_id_is_refused_and_harms_nothing(narrow):
    call = narrow.start(request_id="twice", **ENDLESS)
    next(call)
    assert narrow.refusal(request_id="twice")[0] == "ALREADY_EXISTS"
    assert next(call).chunk.completion_tokens == 2
    assert narrow.call("Abort", request_id="twice").success


def test_no_other_server_can_share_its_port(plain):
    host, port = plain.worker.address.split(":")
    with pytest.raises(OSError, match="in use"):
        socket.create_server((host, int(port)), reuse_port=True)


def test_a_bad_endpoint_is_named_before_the_model_is_looked_for():
    flags = ["./absent", "--engine", "cpu", "--host", "127.0.0.1", "--port", "0", "--grpc"]
    command = [sys.executable, "-m", "disagg_server", "serve", *flags]
    done = subprocess.run(
        [*command, "--remote-prefill-endpoint", "dyn://a.b.c"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "--remote-prefill-endpoint 'dyn://a.b.c' has the scheme dyn" in done.stderr


def test_a_context_worker_that_is_down_and_a_clean_exit(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        remote = "--remote-prefill-endpoint", f"127.0.0.1:{refusing.getsockname()[1]}"
        specs = sim("--grpc", *remote), sim("--grpc", decode=100, disagg_cluster={"a": 1})
        with running(tmp_path, *specs) as (a, b), Client(a) as split, Client(b) as busy:
            status, details = split.refusal()
            assert (status, "cannot connect" in details) == ("UNAVAILABLE", True)
            assert "--grpc ignores disagg_cluster" in b.log()
            call = busy.start(**ENDLESS)
            next(call)
            a.process.send_signal(signal.SIGINT)
            b.process.send_signal(signal.SIGTERM)
            assert failure(lambda: list(call))[0] in ("UNAVAILABLE", "CANCELLED")
            assert (a.process.wait(60), b.process.wait(60)) == (0, 0)
