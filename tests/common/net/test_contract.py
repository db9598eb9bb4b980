"""What the service relies on, from either transport."""

import errno
import socket
import ssl

import pytest
import trustme

from disagg_server.common.core.address import Address
from disagg_server.common.net.upstream.exchange import ReplyTooLarge, TransportError
from disagg_server.common.net.upstream.fast import FastTransport
from disagg_server.common.net.upstream.plain import HttpxTransport
from tests.support.scripted.server import Server, closes, hangs, replies, resets
from tests.support.waiting import loop_turns, until

OK = b"HTTP/1.1 200 OK\r\n"
MAX_REPLY = 100_000


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
async def server():
    server = await Server().start()
    yield server
    await server.close()


@pytest.fixture(params=[FastTransport, HttpxTransport])
async def post(request, server, authority):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(tls)
    transport = request.param(tls, (), MAX_REPLY)

    def post(url=server.url, headers=(), body=b"{}", connect_timeout=5, receiver=None):
        address = Address.parse(url)
        return transport.send(
            address, "/path", headers, body, connect_timeout=connect_timeout, receiver=receiver
        )

    yield post
    await transport.close()


def writes(*pieces, ended=False):
    async def handler(call):
        call.ended = ended
        for piece in pieces:
            await call.write(piece)
            await loop_turns()

    return handler


async def test_the_request_and_its_reply(post, server):
    server.script.append(replies(b"busy", 429, {"Retry-After": "3"}))
    exchange = post(headers=((b"x-one", b"1"),), body=b'{"a": 1}')
    assert await exchange.result() == b"busy"
    assert (exchange.status, exchange.retry_after, exchange.sent) == (429, b"3", True)
    [call] = server.calls
    assert (call.method, call.path, call.raw) == ("POST", "/path", b'{"a": 1}')
    assert call.headers == {
        "host": f"127.0.0.1:{server.port}",
        "content-type": "application/json",
        "content-length": "8",
        "x-one": "1",
    }


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize(
    "reply",
    [
        OK + b"Content-Length: 5\r\n\r\nhello",
        OK
        + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n",
        OK + b"\r\nhello",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: 5\r\n\r\nhello",
    ],
)
async def test_every_framing_in_any_pieces(post, server, reply, step):
    server.script.append(writes(*(reply[i : i + step] for i in range(0, len(reply), step))))
    exchange = post()
    assert (await exchange.result(), exchange.status) == (b"hello", 200)


@pytest.mark.parametrize(
    "handler",
    [
        resets,
        closes,
        writes(b"SSH-2.0-OpenSSH\r\n\r\n"),
        writes(OK + b"Content-Le"),
        writes(OK + b"Content-Length: 9\r\n\r\nhello"),
        writes(OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n"),
        writes(OK + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n"),
    ],
)
async def test_a_broken_reply_is_an_error_and_the_worker_may_have_acted(post, server, handler):
    server.script.append(handler)
    exchange = post()
    with pytest.raises(TransportError):
        await exchange.result()
    assert (exchange.sent, exchange.stale) == (True, False)


async def test_a_reply_has_a_size_limit_unless_it_is_passed_on(post, server):
    got, large = [], b"x" * (MAX_REPLY + 1)
    server.script.extend([replies(large[1:]), replies(large), replies(large)])
    assert await post().result() == large[1:]
    await post(receiver=got.append).result()
    assert b"".join(got) == large
    with pytest.raises(ReplyTooLarge):
        await post().result()


async def test_no_body_makes_a_get(post, server):
    server.pages["/path"] = (200, b"page")
    assert await post(body=None).result() == b"page"


async def test_a_refused_connection_sent_nothing(post, server):
    await server.stop()
    exchange = post()
    with pytest.raises(TransportError, match="cannot connect") as caught:
        await exchange.result()
    assert (exchange.sent, caught.value.errno) == (False, errno.ECONNREFUSED)


async def test_connecting_has_a_time_limit(post):
    # It listens but never accepts, so the TLS handshake gets no answer.
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        exchange = post(f"https://127.0.0.1:{deaf.getsockname()[1]}", connect_timeout=0.1)
        with pytest.raises(TransportError, match="cannot connect"):
            await exchange.result()
    assert not exchange.sent


@pytest.mark.parametrize(("name", "trusted"), [("127.0.0.1", True), ("other.test", False)])
async def test_tls_checks_the_name(post, authority, name, trusted):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    server = await Server().start(ssl=context)
    try:
        exchange = post(f"https://127.0.0.1:{server.port}")
        if trusted:
            assert await exchange.result() == b'{"echo": {}}'
        else:
            with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
                await exchange.result()
            assert not exchange.sent
    finally:
        await server.close()


async def test_a_connection_is_reused_until_it_goes_stale(post, server):
    for _ in range(3):
        await post().result()
    server.script.append(closes)
    exchange = post()
    with pytest.raises(TransportError):
        await exchange.result()
    assert (exchange.stale, server.connections) == (True, 1)


async def test_a_connection_that_its_worker_will_close_is_not_reused(post, server):
    server.script.append(
        writes(OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nok", ended=True)
    )
    assert await post().result() == b"ok"
    await post().result()
    assert server.connections == 2


@pytest.mark.parametrize("post", [FastTransport], indirect=True)  # httpx does not guard against it
async def test_a_stray_reply_is_not_taken_for_the_next(post, server):
    reply = OK + b"Content-Length: 2\r\n\r\nok"
    server.script.append(writes(reply * 2, ended=True))
    assert await post().result() == b"ok"
    assert await post().result() == b'{"echo": {}}'


async def test_closing_reaches_the_worker_at_once(post, server):
    server.script.append(hangs)
    exchange = post()
    await until(lambda: server.open)
    exchange.close()
    await until(server.calls[0].left.is_set)


async def test_closing_before_the_connection_sends_nothing(post, server):
    exchange = post()
    exchange.close()
    await post().result()
    assert (exchange.sent, len(server.calls)) == (False, 1)


async def test_only_a_200_goes_to_the_receiver(post, server):
    got = []
    server.script.extend([replies(b"good"), replies(b"bad", 500)])
    assert await post(receiver=got.append).result() == b""
    assert await post(receiver=got.append).result() == b"bad"
    assert got == [b"good"]


async def test_a_receivers_error_ends_the_exchange(post, server):
    async def endless(call):
        await call.start_stream()
        await call.send(b"x")
        await call.left.wait()

    server.script.append(endless)
    with pytest.raises(ZeroDivisionError):
        await post(receiver=lambda _: 1 / 0).result()
    await until(server.calls[0].left.is_set)
