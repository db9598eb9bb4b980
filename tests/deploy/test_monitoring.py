"""The dashboard and the alert rules, against the real Prometheus and promtool."""

import asyncio
import json
import re
import subprocess
import time
from string import Template

import pytest
import yaml

from tests.deploy.alert_cases import CASES
from tests.deploy.prometheus import scraping
from tests.deploy.test_files import MANIFESTS, ROOT
from tests.support.harness import PROMPT, STREAM, Fleet, Proxy
from tests.support.membership import ADMIN, admin
from tests.support.programs import program
from tests.support.scripted.server import replies
from tests.support.scripted.trtllm import engine_error
from tests.support.streams import dies
from tests.support.traffic import conditional, stored
from tests.support.waiting import until

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
QUERIES = {
    (panel["title"], target["legendFormat"]): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
SELECTOR = re.compile(r"\bdisagg_\w+(?:\{[^}]*\})?")
NEEDS_STORE = re.compile(r"\bdisagg_(shared_state_\w+|replicas|leader)\b")
CHOSEN = {"job": "disagg", "namespace": ".*", "instance": ".*", "__rate_interval": "5m"}


def filled(query):
    return Template(query).substitute(CHOSEN)


def promtool(*words, text=None):
    command = [program("promtool"), *words]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
async def replicas():
    """Two proxies, whose fleet has a worker that is ejected and one that cannot join."""
    fleet, proxies = Fleet("trtllm", 1, 3, {}), []
    for worker in fleet.workers:
        await worker.start()
    late = fleet.generation.pop()
    late.pages["/health"] = (503, b"")
    limits = {"max_body_bytes": 4000, "health_interval": 0.2, "health_timeout": 30}
    config = fleet.config(conditional() | {"proxy": ADMIN | limits})
    try:
        proxies += [Proxy(config), Proxy(config)]
        await until(lambda: all(proxy.is_ready() for proxy in proxies))
        fleet.generation[1].pages["/health"] = (503, b"")
        for fleet.proxy in proxies:
            (await admin(fleet, "add", late, role="generation")).raise_for_status()
        await until(lambda: all(proxy.ejected() for proxy in proxies))
        yield fleet, proxies
    finally:
        for each in (*proxies, *fleet.workers):
            await each.close()


async def traffic(fleet, proxy, turn):
    """Answers, a skipped prefill, faults that are survived, one that is not, and a refusal."""
    cached = PROMPT | STREAM | {"prompt": [turn] * 64 + [1]}
    fleet.p.cached = 4
    fleet.p.events += [stored(10 * turn, [turn] * 32, 32)]
    for body in (cached, cached, PROMPT | {"best_of": 2}):
        (await proxy.post(body)).ok()
    dies(fleet.d, 2)
    await proxy.post(PROMPT | STREAM)
    fleet.d.script.append(replies(engine_error("KV cache transfer failed"), 400))
    await proxy.post(PROMPT)
    fleet.p.script.append(replies({"choices": []}))
    (await proxy.post(PROMPT)).refused(502)
    (await proxy.post({"prompt": "x" * 4000})).refused(413)


async def test_every_query_and_every_rules_selector_has_data(replicas, tmp_path):
    fleet, proxies = replicas
    # Each wants a figure above 0, but for faults that this run does not have.
    idle = ("In flight and waiting", "Buffered bodies", "Context load", "Generation load")
    wanted = {
        f"({filled(query)}) {'>=' if title in idle or 'denied' in legend else '>'} 0"
        for (title, legend), query in QUERIES.items()
    }
    wanted |= {found for rule in RULES.values() for found in SELECTOR.findall(rule["expr"])}
    wanted = {query for query in wanted if not NEEDS_STORE.search(query)}  # in test_outages.py
    # Replicas share their workers, which must not count twice.
    for title, legend, figure, lines in (
        ("Ready proxies", "ready", 2, 1),
        ("Healthy workers", "{{role}}", 1, 2),
        ("Workers by state", "{{role}} {{state}}", 1, 4),
    ):
        query = filled(QUERIES[title, legend])
        wanted.add(f"count(({query}) == {figure}) == {lines} and count(disagg_ready) == 2")

    async with scraping(proxies, tmp_path) as prometheus:
        deadline, turn = time.monotonic() + 90, 1
        while wanted:
            assert time.monotonic() < deadline, "\n".join(wanted)
            for proxy in proxies:
                await traffic(fleet, proxy, turn := turn + 1)
            await asyncio.sleep(1)
            wanted = {query for query in wanted if not await prometheus.values(query)}

        offered = {}
        for variable in DASHBOARD["templating"]["list"][1:]:
            call = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"]))
            offered[variable["name"]] = await prometheus.label_values(*call.groups())
        instances = sorted(f"127.0.0.1:{proxy.port}" for proxy in proxies)
        assert offered == {"job": ["disagg"], "namespace": ["llm"], "instance": instances}


def test_every_query_follows_the_variables_and_no_panel_covers_another():
    panels = DASHBOARD["panels"]
    assert len(QUERIES) == sum(len(panel.get("targets", ())) for panel in panels)
    chosen = 'job=~"$job",namespace=~"$namespace",instance=~"$instance"'
    selectors = [found for query in QUERIES.values() for found in SELECTOR.findall(query)]
    assert [found for found in selectors if chosen not in found] == []
    assert {each["datasource"]["uid"] for each in panels if "targets" in each} == {"${datasource}"}
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        (at["x"] + right, at["y"] + down)
        for at in (panel["gridPos"] for panel in panels)
        for right in range(at["w"])
        for down in range(at["h"])
    ]
    assert len(set(cells)) == len(cells)


@pytest.mark.slow
async def test_promtool_has_nothing_against_our_names(replicas):
    fleet, [proxy, _] = replicas
    await traffic(fleet, proxy, 2)
    lines = (await proxy.http.get("/metrics")).text.splitlines(keepends=True)
    ours = "".join(line for line in lines if re.match(r"(# \w+ )?disagg_", line))
    assert "disagg_kv_event_gaps_total{" in ours
    assert await asyncio.to_thread(promtool, "check", "metrics", text=ours) == (0, "")


def test_promtool_accepts_the_rules():
    status, said = promtool("check", "rules", "--lint-fatal", ALERTS)
    assert (status, f"{len(RULES)} rules found" in said) == (0, True), said


def test_each_alert_fires_and_stays_quiet(tmp_path):
    """Each scenario is a job of its own, so this also shows that fleets are judged apart."""

    def braces(labels):
        return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"

    assert CASES.keys() == RULES.keys()
    inputs, checks = [], []
    for name, case in CASES.items():
        assert case.fires
        assert case.quiet
        for number, scenario in enumerate(case.fires + case.quiet):
            job = {"job": f"{name}-{number}"}
            inputs += [{"series": n + braces(job | more), "values": v} for n, more, v in scenario]
            alert = "ALERTS" + braces(job | {"alertname": name, "alertstate": "firing"})
            query = f"sum without (alertname, alertstate, severity) ({alert})"
            firing = [{"labels": braces(job | case.labels), "value": 1}] * (scenario in case.fires)
            checks.append({"expr": query, "eval_time": "1h", "exp_samples": firing})
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    path = tmp_path / "tests.json"
    path.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    status, said = promtool("test", "rules", path)
    assert status == 0, said


def test_the_proxies_pods_ask_to_be_scraped_where_they_listen():
    pod = MANIFESTS["Deployment", "disagg-proxy"]["spec"]["template"]
    config = yaml.safe_load((ROOT / "deploy/kubernetes/config/proxy.yaml").read_text())
    assert pod["metadata"]["annotations"] == {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(config["port"]),
        "prometheus.io/path": "/metrics",
    }
