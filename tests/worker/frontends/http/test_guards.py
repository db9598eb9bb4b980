"""What a worker refuses to do for whoever can reach it."""

import base64
import json
import pickle
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg_server.worker.kv.signer import HandoffSigner
from tests.support.worker_legs import concurrent_legs, prefilled
from tests.support.worker_process import running, sim

HI = {"prompt": "Hi there"}


def with_params(request, **params):
    return request | {"disaggregated_params": request["disaggregated_params"] | params}


def with_state(request, state):
    return with_params(request, encoded_opaque_state=base64.b64encode(state).decode())


def test_a_made_up_address_is_never_called(context, generation):
    request = prefilled(context, HI)
    ticket = json.loads(base64.b64decode(request["disaggregated_params"]["encoded_opaque_state"]))
    real, _, seal = ticket["endpoint"].rpartition("/")
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        address = f"tcp://127.0.0.1:{decoy.getsockname()[1]}"
        for endpoint in (address, f"{address}/{seal}", f"{address}/{real}/{seal}", f"{address}/é"):
            for forged in (
                with_state(request, json.dumps(ticket | {"endpoint": endpoint}).encode()),
                with_params(concurrent_legs(context, HI)[1], ctx_info_endpoint=endpoint),
            ):
                response = generation.post(forged, timeout=5)
                assert response.status_code == 400
                assert "not from a context worker of this cluster" in response.json()["message"]
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
    generation.ask(request)


def test_a_pickle_is_not_loaded(context, generation, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    request = prefilled(context, HI)
    assert generation.post(with_state(request, pickle.dumps(Touch()))).status_code == 400
    assert not (tmp_path / "loaded").exists()
    generation.ask(request)


def test_a_worker_of_another_cluster_and_its_body_limit(context, generation, tmp_path):
    spec = sim(env={"XDG_STATE_HOME": str(tmp_path)}, max_body_bytes=2000)
    with running(tmp_path, spec) as (stranger,):
        request = prefilled(context, HI)
        assert "internal_request_auth_key" in stranger.post(request).json()["message"]
        generation.ask(request)

        body = json.dumps(HI).encode()
        for size, status in ((2000, 200), (2001, 413), (5 << 20, 413)):
            for content in (body.ljust(size), iter([body.ljust(size)])):
                assert stranger.http.post("/v1/completions", content=content).status_code == status


def test_workers_that_start_together_agree_on_a_private_secret(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        seals = pool.map(HandoffSigner.of_this_user, [{"XDG_STATE_HOME": str(tmp_path)}] * 8)
        assert len({seal.put_on("tcp://a:1") for seal in seals}) == 1
    (file,) = (tmp_path / "disagg-server").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_without_a_place_for_the_secret_a_worker_trusts_only_itself(tmp_path, caplog):
    (tmp_path / "file").touch()
    one, other = (
        HandoffSigner.of_this_user({"XDG_STATE_HOME": str(tmp_path / "file")}) for _ in "12"
    )
    sealed = one.put_on("tcp://a:1")
    assert (one.is_on(sealed), other.is_on(sealed)) == (True, False)
    assert "internal_request_auth_key" in caplog.text
