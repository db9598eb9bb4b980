"""Keys and TLS, and what must not pass from one side of the proxy to the other, or to its log."""

import asyncio
import json
import logging
import ssl

import pytest
import trustme

from disagg_server.common.config.describe import as_data, as_text
from disagg_server.common.config.load import ConfigError, parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.listener import server_tls
from tests.support.harness import COMPLETIONS, MESSAGES, PROMPT, STREAM, Result, every_engine
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import replies, resets
from tests.support.scripted.trtllm import engine_error
from tests.support.waiting import TIMEOUT_SECONDS, until
from tests.support.wire import as_bytes, ask, connect, head, refusals, request

MARKER = "marker-of-the-client"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_only_health_live_and_the_empty_page_need_no_key(start):
    fleet = await start(environ={"DISAGG_API_KEYS": "first, second"})
    http = fleet.proxy.http
    for path in ("/health", "/live", "/"):
        assert (await http.get(path)).status_code == (await http.head(path)).status_code == 200

    spec = (await http.get("/openapi.json", headers=bearer("first"))).json()
    closed = {*spec["paths"], "/docs", "/openapi.json", "/x", "/health/", "/live/%2e%2e/version"}
    closed -= {"/health", "/live"}
    for path in closed:
        for method in ("GET", "POST"):
            assert (await http.request(method, path, json=PROMPT)).status_code == 401
    wrong = ["", "Bearer", "Bearer firs", "Bearer first1", "Bearer first, second", "Basic first"]
    wrong += ["first", "Bearer FIRST", "Bearer \xe9"]
    for value in wrong:
        result = await ask(fleet.proxy, request(PROMPT, f"authorization: {value}"))
        assert "first" not in result.refused(401)
        assert result.response.headers["www-authenticate"] == "Bearer"
    (await ask(fleet.proxy, head("content-length: 1000"))).refused(401)  # with its body unsent
    assert fleet.p.calls == []

    for value in ("Bearer first", "bearer  second"):
        (await fleet.post(PROMPT, headers={"authorization": value})).ok()
    (await fleet.post(PROMPT, headers=bearer("placeholder") | {"x-api-key": "first"})).ok()
    http.headers.update(bearer("second"))
    assert await refusals(fleet.proxy) == {"invalid_api_key": 2 * len(closed) + len(wrong) + 1}


@pytest.mark.parametrize("keys", ["", "hush,", "hush, ,hush", "hush\x01", "hüsh"])
def test_a_key_that_went_missing_does_not_open_the_proxy(keys):
    for data, environ in (({"proxy": {"api_keys": keys}}, {}), ({}, {"DISAGG_API_KEYS": keys})):
        with pytest.raises(ConfigError, match=r"(?i)api_keys") as raised:
            parse_config(data, environ)
        assert "hush" not in str(raised.value)


def test_check_shows_no_key():
    config = parse_config({"proxy": {"api_keys": ["hush"], "worker_api_key": "hush"}}).config
    assert "api_keys" in as_text(config)
    assert "hush" not in as_text(config) + json.dumps(as_data(config)) + repr(config)


@every_engine
async def test_each_side_has_its_own_key_and_the_log_has_neither(start, engine, caplog):
    caplog.set_level(logging.DEBUG, "disagg_server")
    fleet = await start(
        engine,
        run=False,
        workers={"decode": {"key": "hush-signing"}},
        internal_request_auth_key="hush-signing",
        proxy={"api_keys": ["hush-client"], "worker_api_key": "hush-worker"},
    )
    for worker in fleet.workers:
        worker.bearer = "hush-worker"
        await worker.start()
    proxy = await fleet.launch().ready()
    proxy.http.headers.update(bearer("hush-client") | {"x-api-key": "hush-client"})

    body = PROMPT | STREAM | {"prompt": "hush-prompt"}
    assert (await proxy.post(body)).ok().text == expected_text(body)
    assert (await proxy.http.get("/v1/models")).status_code == 200
    fleet.p.script.append(replies({"count": 1}))
    assert (await proxy.http.post("/tokenize", json=body)).json() == {"count": 1}
    (await proxy.post(body, headers=bearer("hush-worker") | {"x-api-key": "hush-worker"})).refused(
        401
    )
    # Failures are what gets logged, and a worker's error may quote the request.
    failures = [replies(engine_error("hush-prompt"), status) for status in (400, 500)] + [resets]
    if engine in ("trtllm", "vllm"):  # the others need nothing from the context worker's reply
        failures.append(replies(b"hush-prompt"))
    for failure in failures:
        fleet.p.script.append(failure)
        await proxy.post(body)

    for call in fleet.p.calls + fleet.d.calls:
        assert call.headers["authorization"] == "Bearer hush-worker"
        assert "hush-client" not in repr(call.headers)
    assert "failed a request" in caplog.text
    assert "hush" not in caplog.text + json.dumps(await proxy.info())


async def test_a_relayed_error_names_no_worker(start):
    fleet = await start("vllm", proxy={"worker_api_key": "hush"})
    fleet.p.script.append(replies(engine_error(f"{fleet.p.url} dislikes hush"), 500))
    message = Result(await fleet.proxy.http.post("/tokenize", json={})).refused(500)
    assert message == "[hidden] dislikes [hidden]"


async def test_a_side_route_skips_an_ejected_worker(start):
    fleet = await start("vllm", context=2, proxy={"health_interval": 0.02})
    fleet.p.pages["/health"] = (503, b"")
    await until(lambda: len(fleet.proxy.pool.router.context.usable) == 1)
    fleet.context[1].script.extend([replies({})] * 2)
    for _ in range(2):
        assert (await fleet.proxy.http.post("/tokenize", json={})).status_code == 200
    assert fleet.p.calls == []


async def test_a_clients_text_reaches_no_header_and_no_log(start, caplog):
    caplog.set_level(logging.DEBUG, "disagg_server")
    fleet = await start(router="conversation")
    text, path = "a\r\ninjected: 1", "/a%0d%0ainjected:%201"
    fleet.p.script.append(replies(engine_error(text), 500))
    results = [
        await fleet.post(MESSAGES | {"model": text}),
        await fleet.post(MESSAGES | {"conversation_params": {"conversation_id": text}}),
        await ask(fleet.proxy, request(PROMPT, path=path)),
        await ask(fleet.proxy, request(PROMPT, "host: injected", path=COMPLETIONS + "/")),
        await ask(fleet.proxy, request(PROMPT, "x-request-id: injected\x1b[2J")),
    ]
    assert text in results[2].refused(404)
    headers = [result.response.headers for result in results]
    headers += [call.headers for call in fleet.p.calls + fleet.d.calls]
    assert "injected" not in repr(headers) + caplog.text


@pytest.mark.parametrize("path", [COMPLETIONS, "/tokenize"])
async def test_no_spelling_of_a_handoff_gets_through(start, path):
    fleet = await start("vllm")
    fleet.p.script.extend([replies({})] * 20 * (path != COMPLETIONS))
    smuggled = [
        '"di\\u017faggregated_params": %s',  # Go folds a long s to an s
        '"\\u212av_transfer_params": %s',  # and the Kelvin sign to a k
        '"BOOTSTRAP_ROOM": null, "BOOTSTRAP_ROOM": %s',
        '"vllm_xargs": {"kv_transfer_params": %s}, "vllm_xargs": {}',
        '"vllm_xargs": {}, "vllm_xargs": {"kv_transfer_params": %s}',
        '"VLLM_xarg\\u0073": {"KV_transfer_param\\u0073": %s}',
        '"sampling_params": {"extra_args": {"kv_transfer_params": %s}}',
    ]
    for fields in smuggled:
        text = f"{json.dumps(PROMPT)[:-1]}, {fields % json.dumps(MARKER)}}}"
        assert (await fleet.proxy.http.post(path, content=text)).status_code == 200
    stringified = PROMPT | {"vllm_xargs": json.dumps({"kv_transfer_params": MARKER})}
    assert "vllm_xargs" in Result(await fleet.proxy.http.post(path, json=stringified)).refused(400)
    assert len(fleet.p.calls) == len(smuggled)
    assert not any(MARKER.encode() in call.raw for call in fleet.p.calls + fleet.d.calls)
    fleet.p.script.clear()


@pytest.mark.slow
async def test_clients_over_tls(start, tmp_path):
    authority, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    files = {f"tls_{kind}_file": str(tmp_path / f"{kind}.pem") for kind in ("cert", "key")}
    fleet = await start(proxy=files | {"receive_timeout": 1.5, "max_body_bytes": 1000})
    fleet.check_after = False

    async with connect(fleet.proxy.port, ssl=trusting) as wire:
        wire.send(request(PROMPT | STREAM))
        assert (await wire.answer()).ok().text == expected_text(PROMPT)
        wire.send(request(as_bytes(PROMPT).ljust(1 << 20)))
        (await wire.answer()).refused(413)
    async with connect(fleet.proxy.port) as plain, connect(fleet.proxy.port) as silent:
        plain.send(request(PROMPT))
        assert b"HTTP" not in await asyncio.wait_for(plain.reader.read(), TIMEOUT_SECONDS)
        assert await silent.ended()
    assert len(fleet.p.calls) == 1


def test_a_certificate_that_cannot_be_used_says_why(tmp_path):
    authority, cert, key = trustme.CA(), tmp_path / "cert.pem", tmp_path / "key.pem"
    authority.issue_cert("a").cert_chain_pems[0].write_to_path(cert)
    authority.issue_cert("b").private_key_pem.write_to_path(key)
    with pytest.raises(StartupError, match="not that certificate's"):
        server_tls(cert, key)
    with pytest.raises(StartupError, match="its private key"):
        server_tls(cert, None)
    with pytest.raises(ConfigError, match="needs tls_cert_file"):
        parse_config({"proxy": {"tls_key_file": str(key)}})
