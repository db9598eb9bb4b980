"""The real Prometheus, scraping the given proxies as the job `disagg`."""

import asyncio
import math
import re
from contextlib import asynccontextmanager, suppress

import httpx
import yaml

from tests.support.programs import program
from tests.support.waiting import until


class Prometheus:
    def __init__(self, http):
        self.http = http

    async def values(self, query):
        """Without NaN, which a panel shows as nothing."""
        reply = await self.http.post("/api/v1/query", data={"query": query})
        assert reply.status_code == 200, f"{query}: {reply.text}"
        found = [float(each["value"][1]) for each in reply.json()["data"]["result"]]
        return sorted(filter(math.isfinite, found))

    async def label_values(self, selector, label):
        reply = await self.http.get(f"/api/v1/label/{label}/values", params={"match[]": selector})
        return reply.json()["data"]


@asynccontextmanager
async def scraping(proxies, folder):
    targets = [f"127.0.0.1:{proxy.port}" for proxy in proxies]
    job = {
        "job_name": "disagg",
        "static_configs": [{"targets": targets, "labels": {"namespace": "llm"}}],
    }
    config, log = folder / "prometheus.yaml", folder / "prometheus.log"
    config.write_text(yaml.dump({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={folder / 'data'}",
            "--web.listen-address=127.0.0.1:0",
            stdout=output,
            stderr=output,
        )

    def address():
        text = log.read_text()
        assert process.returncode is None, text
        return "Server is ready" in text and re.search(r'"Listening on".* address=(\S+)\s', text)

    try:
        await until(address)
        url = f"http://{address()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
            yield Prometheus(http)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
