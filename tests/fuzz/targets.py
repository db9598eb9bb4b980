"""What must hold for any bytes from a worker, however the network splits them.

Hypothesis drives these in CI, and atheris in `scripts/interop fuzz`.
"""

import re
from contextlib import suppress
from itertools import cycle

import h11

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.request import CHAT
from disagg_server.common.core.sse import Framer, event_data
from disagg_server.common.net.upstream.exchange import Exchange, TransportError
from disagg_server.common.net.upstream.fast import _Connection
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.resume.plan import Plan
from disagg_server.proxy.pipeline.resume.splice import Splice
from disagg_server.proxy.pipeline.resume.transcript import Transcript
from tests.support.parsing import parse_request

_LIMIT = 1 << 20
_REQUEST = parse_request(CHAT, b'{"messages": [{"role": "user", "content": ""}], "stream": true}')
_CONTEXT = {"usage": {"prompt_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}}

_OK = b"HTTP/1.1 200 OK\r\n"
REPLIES = [
    _OK + b"Content-Length: 5\r\n\r\nhello",
    _OK + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n",
    b"HTTP/1.0 429 Busy\r\nRetry-After: 3\r\nConnection: close\r\n\r\nhello",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
]
_TOKEN = b'data: {"id":"a","choices":[{"index":0,"delta":{"content":"Hi"},"token_ids":[1]}]}\n\n'
STREAMS = [
    b'data: {"id":"a","prompt_token_ids":[1],"choices":[{"delta":{"role":"assistant"}}]}\n\n'
    + _TOKEN * 3
    + b'data: {"choices":[{"delta":{},"finish_reason":"stop","disaggregated_params":{}}]}\n\n'
    + b'data: {"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":2}}\n\n'
    + b"data: [DONE]\n\n",
    b': hi\r\n\r\nevent: x\r\ndata: {"choices":\r\ndata:[{"text":"a","logprobs":'
    b'{"text_offset":[0]}}]}\r\n\r\n',
    _TOKEN + b'data: {"choices":[{"delta":{"reasoning":"a","tool_calls":[{}]}}]}\r\r',
    _TOKEN + b'data: {"error":{"message":"no","code":500}}\n\n',
]


def pieces(data, sizes):
    at = 0
    for size in cycle(sizes):
        if at >= len(data):
            return
        yield data[at : at + size]
        at += size


def http_client(data, sizes):
    """The split changes nothing, and where h11 also reads a reply, it reads the same one."""
    whole = _read_reply([data] if data else [])
    assert _read_reply(pieces(data, sizes)) == whole
    if whole is not None and (theirs := _read_with_h11(data)) is not None:
        assert whole == theirs


def sse_framing(data, sizes):
    """The events are those that the format's own line-by-line rules give."""
    framer, found = Framer(_LIMIT), []
    for piece in pieces(data, sizes):
        events = framer.feed(piece)
        assert events == b"" or events.endswith(b"\n\n")
        found += [payload for _, payload in event_data(events) if payload is not None]
    assert found == _read_events(data)


def relay(data, sizes):
    """A bad stream is an `ApiError` and never a crash, and a client gets only whole events."""
    by_event = re.split(rb"(?<=\n\n)", data)  # as they mostly come
    for resumed in (False, True):
        sink = _Sink()
        if resumed:
            said, plan = Transcript(text="H"), Plan({}, replay=True)
            sink = Splice(sink, said, plan, {"id": "first"}, {"prompt_tokens": 2}, False)
        relay = Relay(_REQUEST, sink, _CONTEXT, _LIMIT, hide_ids=True)
        with suppress(ApiError):
            any(map(relay.feed, filter(None, by_event) if sizes[0] % 2 else pieces(data, sizes)))
            relay.check_complete()
            relay.end()
        assert isinstance(relay.transcript().text, str)


TARGETS = {"http": (http_client, REPLIES), "sse": (sse_framing, STREAMS), "relay": (relay, STREAMS)}


class _Socket:
    closed = False

    def write(self, _):
        pass

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True


class _Sink:
    def write(self, events):
        assert events.endswith(b"\n\n")
        assert b"[DONE]" not in _read_events(events)

    def end(self, events, usage_chunk):
        if events:
            self.write(events)


class _NoWrites:
    def write(self, transport, data):
        pass

    def flush(self):
        pass


def _read_reply(reads):
    connection = _Connection({}, set(), _NoWrites())
    socket, exchange = _Socket(), Exchange(None, _LIMIT)
    connection.connection_made(socket)
    connection.send(exchange, b"")
    for read in reads:
        if not socket.closed:
            connection.data_received(read)
    connection.connection_lost(None)
    try:
        exchange.result().send(None)
    except StopIteration as done:
        return exchange.status, done.value
    except TransportError:
        return None
    raise AssertionError("the exchange outlived its connection")


def _read_with_h11(data):
    parser, status, body = h11.Connection(h11.CLIENT), None, b""
    parser.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
    parser.send(h11.EndOfMessage())
    parser.receive_data(data)
    parser.receive_data(b"")
    with suppress(h11.RemoteProtocolError):
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
        return status, body
    return None


def _read_events(data):
    events, lines = [], []
    for line in re.split(rb"\r\n|\r|\n", data)[:-1]:
        if line.startswith(b"data:"):
            lines.append(line[5:].strip())
        elif not line and lines:
            events.append(b"\n".join(lines))
            lines = []
    return events
