"""What only a process of its own can show: signals, and the limits that the system sets."""

import asyncio
import re
import resource
import signal
import sys
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from tests.end_to_end.proxy_process import proxy_process
from tests.support.harness import Result
from tests.support.waiting import until
from tests.support.wire import connect, head, request
from tests.support.worker_legs import streamed_text
from tests.support.worker_process import running, sim

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")
HI = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("workers"), sim(), sim(decode=50)) as workers:
        yield workers


def memory(process, name):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{name}:\s+(\d+) kB", status)[1]) << 10


async def test_after_sigterm_it_fails_its_health_check_and_serves_on(tmp_path, workers):
    urls = [worker.url for worker in workers]
    with proxy_process(tmp_path, *urls, proxy={"shutdown_grace": 600}) as (url, process, _):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:

            async def is_draining():
                return (await http.get("/health")).status_code == 503

            process.terminate()
            await until(is_draining)
            assert (await http.get("/live")).status_code == 200
            Result(await http.post("/v1/completions", json=HI)).ok()
            process.terminate()  # a second signal ends the grace period


async def test_sigterm_during_twenty_streams(tmp_path, workers):
    context, generation = workers
    body = {"prompt": "Hi", "max_tokens": 125, "ignore_eos": True, "stream": True}
    expected = streamed_text(context.post(body))
    urls, settings = (context.url, generation.url), {"shutdown_grace": 0.1}
    with proxy_process(tmp_path, *urls, proxy=settings) as (url, process, _):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            request = http.build_request("POST", "/v1/completions", json=body)
            streams = await asyncio.gather(*(http.send(request, stream=True) for _ in range(20)))
            process.terminate()
            await asyncio.gather(*(reply.aread() for reply in streams))
            assert [Result(reply).ok().text for reply in streams] == [expected] * 20
            assert process.wait(60) == 0  # although this client keeps its connections open


@linux_only
async def test_oversized_input_is_refused_under_a_memory_cap(tmp_path, workers):
    """Twelve clients send 768 MiB in all to a proxy that may grow by 128 MiB."""
    piece = b" " * (1 << 20)

    async def flood(first, more):
        async with connect(urlsplit(url).port) as wire:
            wire.send(first)
            for _ in range(64):
                wire.send(more)
                await wire.writer.drain()
            return (await wire.answer()).error["code"]

    settings = {"max_body_bytes": 16 << 20, "max_buffered_bytes": 32 << 20}
    urls = [worker.url for worker in workers]
    with proxy_process(tmp_path, *urls, proxy=settings) as (url, process, _):
        cap, before = memory(process, "VmSize") + (128 << 20), memory(process, "VmRSS")
        resource.prlimit(process.pid, resource.RLIMIT_AS, (cap, cap))
        chunked = head("transfer-encoding: chunked"), b"100000\r\n%b\r\n" % piece
        codes = await asyncio.gather(
            flood(head(f"content-length: {64 << 20}"), piece),
            flood(head()[:-2] + b"x: a", piece.replace(b" ", b"a")),
            *(flood(*chunked) for _ in range(10)),
        )
        assert codes[:2] == ["body_too_large", "headers_too_large"]
        assert set(codes[2:]) <= {"body_too_large", "buffers_full"}
        async with connect(urlsplit(url).port) as wire:
            wire.send(request(b'{"prompt": ' + b"[" * (15 << 20)) + request(HI))
            (await wire.answer()).refused(400)
            (await wire.answer()).ok()
        assert memory(process, "VmHWM") - before < 80 << 20
        process.send_signal(signal.SIGINT)


async def test_it_raises_a_low_limit_on_open_files(tmp_path, workers):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
        try:
            started = proxy_process(tmp_path, *(worker.url for worker in workers))
            url, process, _ = stack.enter_context(started)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        async with AsyncExitStack() as opened:
            port = urlsplit(url).port
            wires = [await opened.enter_async_context(connect(port)) for _ in range(150)]
            for wire in wires:
                wire.send(request(HI))
            for wire in wires:
                (await wire.answer()).ok()
        process.send_signal(signal.SIGINT)
