"""The Kubernetes source and its real client library, against a scripted API server."""

import asyncio
import json
import sys
from contextlib import ExitStack, asynccontextmanager

import httpx
import pytest
import trustme

from benchmarks.chaos.fleet import Server
from disagg_server.common.config.kubernetes import KubernetesSettings
from disagg_server.common.config.load import ConfigError, parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.common.registry.members import Member
from disagg_server.proxy.membership.sources import kubernetes
from disagg_server.proxy.membership.sources.kubernetes import KubernetesSource
from tests.proxy.membership.sources.kube_api import KubeApi, pod, status
from tests.support.waiting import until
from tests.support.worker_process import running, sim

SERVICES = {"context_service": "ctx", "generation_service": "gen"}
A, B = pod("a", "127.0.0.1"), pod("b", "127.0.0.2")


@pytest.fixture(autouse=True)
def no_real_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(kubernetes, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(kubernetes, "_PAUSE_SECONDS", 0.05)


@pytest.fixture
async def api(tmp_path):
    server = KubeApi(tmp_path)
    await server.start()
    yield server
    await server.close()


@pytest.fixture
def in_a_pod(api, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))


@asynccontextmanager
async def watching(**settings):
    """Yields the list of reports so far."""
    reports = []
    source = KubernetesSource(KubernetesSettings(**SERVICES | settings))
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(source.watch(reports.append))
        yield reports
        task.cancel()


async def more_calls(api, count=4):
    goal = len(api.calls) + count
    await until(lambda: len(api.calls) >= goal)


async def first_report(**settings):
    async with watching(**settings) as reports:
        await until(lambda: reports)
    return reports[0]


def ids(reports):
    return ["".join(sorted(member.id for member in report)) for report in reports]


@pytest.mark.usefixtures("in_a_pod")
class TestInAPod:
    @pytest.mark.slow
    async def test_follows_both_roles_over_several_slices(self, api):
        api.put("ctx-1", "ctx", A)
        api.put("gen-1", "gen", B)
        async with watching() as reports:
            await until(lambda: reports)
            assert reports[0] == {
                Member("http://127.0.0.1:8001", "context", "a"),
                Member("http://127.0.0.2:8001", "generation", "b"),
            }
            api.put("gen-2", "gen", pod("c", "127.0.0.3"), B)  # b moves to another slice
            api.put("gen-1", "gen", ports=())
            api.put("ctx-1", "ctx", pod("d", "127.0.0.1"))  # a new pod, on the old address
            api.delete("gen-2")
            await until(lambda: ids(reports)[-1] == "d")
        assert ids(reports) == ["ab", "abc", "bcd", "d"]

    @pytest.mark.parametrize(
        ("conditions", "listed"),
        [
            ({}, True),
            ({"ready": True, "serving": True, "terminating": False}, True),
            ({"ready": False}, False),
            ({"ready": False, "serving": True, "terminating": True}, False),
            ({"ready": True, "serving": True, "terminating": True}, False),
            ({"ready": True, "serving": False, "terminating": False}, False),
        ],
    )
    async def test_conditions(self, api, conditions, listed):
        api.put("ctx-1", "ctx", pod("a", "127.0.0.1", **conditions))
        api.put("gen-1", "gen", pod(None, "127.0.0.2", **conditions))
        assert len(await first_report()) == 2 * listed

    async def test_a_stale_slice_does_not_keep_a_terminating_pod(self, api):
        api.put("ctx-1", "ctx", A, B)
        api.put("ctx-2", "ctx", pod("a", "127.0.0.1", ready=False, terminating=True))
        assert ids([await first_report()]) == ["b"]

    @pytest.mark.parametrize(
        ("family", "both", "unnamed"),
        [("ipv4", "127.0.0.1", "127.0.0.9"), ("IPv6", "[fd00::1]", "[fd00::9]")],
    )
    async def test_a_dual_stack_pod_is_listed_once(self, api, family, both, unnamed):
        api.put("ctx-4", "ctx", A, B, pod(None, "127.0.0.9"))
        sixes = pod("a", "FD00:0::1"), pod("c", "fd00::3"), pod(None, "fd00::9")
        api.put("ctx-6", "ctx", *sixes, family="IPv6")
        hosts = {"a": both, "b": "127.0.0.2", "c": "[fd00::3]", "": unnamed}
        assert await first_report(ip_family=family, scheme="https") == {
            Member(f"https://{host}:8001", "context", uid) for uid, host in hosts.items()
        }

    async def test_a_pod_keeps_its_family_while_its_slices_disagree(self, api):
        api.put("ctx-4", "ctx", pod("a", "127.0.0.1", ready=False))
        api.put("ctx-6", "ctx", pod("a", "fd00::1"), family="IPv6")
        assert await first_report() == frozenset()

    async def test_one_service_can_hold_both_roles(self, api):
        api.put("ctx-1", "ctx", A)
        found = await first_report(generation_service="ctx")
        assert {member.role for member in found} == {"context", "generation"}

    @pytest.mark.parametrize(
        ("name", "urls", "warning"),
        [
            ("http", {"http://127.0.0.1:8001"}, None),
            (None, set(), "no single port. Set proxy.kubernetes.port_name to one of its ports"),
            ("api", set(), "no port is named api"),
        ],
    )
    async def test_choice_of_port(self, api, caplog, name, urls, warning):
        api.put("ctx-1", "ctx", A, ports=[("metrics", 9090), ("http", 8001)])
        assert {member.url for member in await first_report(port_name=name)} == urls
        assert ("metrics, http" in caplog.text) == bool(warning)
        assert warning is None or warning in caplog.text

    async def test_a_missing_service_is_named_once(self, api, caplog):
        api.put("ctx-1", "ctx", A)
        async with watching() as reports:
            await until(lambda: reports)
            api.put("ctx-1", "ctx", B)
            await until(lambda: len(reports) == 2)
        [warning] = caplog.messages
        assert "gen has no EndpointSlice" in warning
        assert "proxy.kubernetes.generation_service" in warning

    async def test_a_watch_that_ends_goes_on_from_its_bookmark(self, api):
        async with watching() as reports:
            await until(lambda: api.watched)
            version = api.bookmark()
            api.end_watches()
            api.put("ctx-1", "ctx", A)
            await until(lambda: ids(reports) == ["", "a"])
        assert api.calls == [("list", None), ("watch", "1"), ("watch", version)]

    async def test_gone_leads_to_a_new_list_and_no_alarm(self, api, caplog):
        api.put("ctx-1", "ctx", A)
        api.put("gen-1", "gen")
        async with watching() as reports:
            await until(lambda: api.watched)
            api.end_watches()
            api.delete("ctx-1")
            api.put("ctx-2", "ctx", B)
            api.forget_history()
            await until(lambda: len(reports) == 2)
        assert ids(reports) == ["a", "b"]
        assert caplog.messages == []

    async def test_an_outage_keeps_the_membership(self, api, caplog):
        caplog.set_level("INFO")
        api.put("ctx-1", "ctx", A)
        async with watching() as reports:
            await until(lambda: api.watched)
            await api.stop()
            api.put("ctx-1", "ctx", B)
            await until(lambda: "Cannot connect" in caplog.text)
            assert ids(reports) == ["a"]
            await api.start()
            await until(lambda: "being watched again" in caplog.text)
            api.put("ctx-1", "ctx", A, B)
            await until(lambda: len(reports) == 3)
        assert ids(reports) == ["a", "b", "ab"]

    async def test_a_silent_server_is_given_up_on(self, api, caplog, monkeypatch):
        monkeypatch.setattr(kubernetes, "_ANSWER_SECONDS", 0.1)
        api.mute = True
        api.put("ctx-1", "ctx", A)
        async with watching() as reports:
            await until(lambda: "no answer in time" in caplog.text)
            assert reports == []  # so the config's own lists still count
            monkeypatch.setattr(kubernetes, "_ANSWER_SECONDS", 15)
            api.mute = False
            await until(lambda: ids(reports) == ["a"])

    @pytest.mark.slow
    async def test_a_watch_that_outlives_its_time_is_replaced(self, api, monkeypatch):
        monkeypatch.setattr(kubernetes, "_WATCH_SECONDS", -14)  # one second in all
        async with watching():
            await until(lambda: [verb for verb, _ in api.calls].count("watch") == 2)

    @pytest.mark.parametrize(
        ("event", "logged"),
        [
            ({"type": "ERROR", "object": status(500, "etcd is away")}, "500 etcd is away"),
            ({"type": "ADDED", "object": {"endpoints": 3}}, "$.endpoints"),
            ("<html>", "Expected `object`"),
        ],
    )
    async def test_a_bad_event_loses_nothing(self, api, caplog, event, logged):
        api.put("ctx-1", "ctx", A)
        async with watching() as reports:
            await until(lambda: api.watched)
            api.send(event)
            api.put("ctx-2", "ctx", B)
            await until(lambda: len(reports) == 2)
        assert ids(reports) == ["a", "ab"]
        assert logged in caplog.text

    @pytest.mark.parametrize("verb", ["list", "watch"])
    async def test_forbidden_is_logged_once_with_the_fix(self, api, caplog, verb):
        api.verbs.remove(verb)
        async with watching() as reports:
            await more_calls(api, 6)
            api.verbs.add(verb)
            await until(lambda: api.watched)
            api.put("ctx-1", "ctx", A)
            await until(lambda: ids(reports)[-1] == "a")
        [warning] = [message for message in caplog.messages if "403" in message]
        assert f"cannot {verb}" in warning
        assert "namespace serving with the verbs list and watch on endpointslices" in warning

    async def test_the_namespace_can_be_another(self, api):
        api.namespace = "elsewhere"
        api.put("ctx-1", "ctx", A)
        assert ids([await first_report(namespace="elsewhere")]) == ["a"]

    async def test_without_a_token_it_says_so(self, tmp_path):
        (tmp_path / "token").unlink()
        source = KubernetesSource(KubernetesSettings(**SERVICES))
        with pytest.raises(StartupError, match="automountServiceAccountToken"):
            await source.watch(print)


@pytest.mark.parametrize("inside", [True, False])
async def test_a_rotated_token_is_picked_up(api, in_a_pod, tmp_path, caplog, inside):
    async with watching(kubeconfig=None if inside else api.kubeconfig()) as reports:
        await until(lambda: api.watched)
        api.token = "second-token"
        api.end_watches()
        api.put("ctx-1", "ctx", A)
        await until(lambda: "401" in caplog.text)
        (tmp_path / "token").write_text(api.token)
        await until(lambda: ids(reports) == ["", "a"])
    assert "-token" not in caplog.text


@pytest.mark.parametrize(("context", "namespace"), [(None, "serving"), ("bare", "default")])
async def test_a_kubeconfig_gives_the_namespace(api, context, namespace):
    api.namespace = namespace
    api.put("ctx-1", "ctx", A)
    found = await first_report(kubeconfig=api.kubeconfig(), kubeconfig_context=context)
    assert ids([found]) == ["a"]


async def test_a_server_of_another_authority_gets_no_token(api, tmp_path, caplog):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    async with watching(kubeconfig=api.kubeconfig()):
        await until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
    assert api.calls == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"current-context": "other"}, "name other"),
        ({"users": [{"name": "proxy", "token": "a-secret"}]}, "Expected key user"),
        ({"clusters": [{"name": "test", "cluster": {"sever": "x"}}]}, "has no server"),
    ],
)
async def test_a_bad_kubeconfig_is_named(api, change, cause):
    settings = KubernetesSettings(**SERVICES, kubeconfig=api.kubeconfig())
    settings.kubeconfig.write_text(json.dumps(json.loads(settings.kubeconfig.read_text()) | change))
    with pytest.raises(StartupError, match=f"cannot use the kubeconfig .*{cause}") as caught:
        await KubernetesSource(settings).watch(print)
    assert "a-secret" not in str(caught.value)


async def test_outside_a_pod_it_asks_for_a_kubeconfig():
    with pytest.raises(StartupError, match=r"set proxy\.kubernetes\.kubeconfig"):
        await KubernetesSource(KubernetesSettings(**SERVICES)).watch(print)


def test_without_the_library_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    with pytest.raises(StartupError, match="needs kubernetes-asyncio"):
        KubernetesSource(KubernetesSettings(**SERVICES))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"context_service": None}, "context_service: is required"),
        ({"context_service": "ctx.default.svc"}, "context_service: must be a bare Kubernetes name"),
        ({"port_name": 8001}, "port_name: must be the name of one of the Service's ports"),
        ({"namspace": "x"}, "Did you mean namespace"),
        ({"kubeconfig": "/no/such/file"}, "kubeconfig: must be the path of a file"),
        ({"kubeconfig_context": "main"}, "needs kubeconfig too"),
    ],
)
def test_bad_settings(block, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"proxy": {"kubernetes": SERVICES | block}})


async def test_the_proxy_serves_from_what_it_finds(api, tmp_path):
    key = {"internal_request_auth_key": "test"}
    with ExitStack() as stack:
        [worker] = stack.enter_context(running(tmp_path, sim(**key)))
        ports = [("http", int(worker.address.rpartition(":")[2]))]
        api.put("ctx-1", "ctx", A, ports=ports)
        proxy = Server("proxy", tmp_path, stack)
        block = {"kubernetes": SERVICES | {"kubeconfig": api.kubeconfig()}}
        config = {"hostname": "127.0.0.1", "port": proxy.port, "proxy": block}
        await proxy.launch(config | key, "disaggregated", "-c")
        async with httpx.AsyncClient(base_url=proxy.url, trust_env=False, timeout=30) as http:

            async def answers(code):
                async def attempt():
                    response = await http.post("/v1/completions", json={"prompt": "Hi"})
                    return response.status_code == code and response

                return await until(attempt)

            await until(lambda: api.watched)
            await answers(503)
            api.put("gen-1", "gen", A, ports=ports)
            assert (await answers(200)).json()["usage"]["completion_tokens"] == 16
            api.delete("gen-1")
            assert "generation" in (await answers(503)).text


@pytest.mark.usefixtures("in_a_pod")
async def test_a_pod_is_reported_with_the_revision_of_its_label(api):
    api.put("ctx-1", "ctx", A)
    async with watching() as reports:
        await until(lambda: reports and api.watched)
        api.revisions["b"] = "v2"
        api.put("ctx-1", "ctx", A, B)
        await until(lambda: len(reports) == 2)
    assert {each.id: each.labels.revision for each in reports[1]} == {"a": "default", "b": "v2"}


@pytest.mark.usefixtures("in_a_pod")
async def test_a_role_that_cannot_list_pods_still_finds_workers(api, caplog):
    api.revisions = None
    api.put("ctx-1", "ctx", A)
    assert [member.labels.revision for member in await first_report()] == ["default"]
    assert caplog.text.count("Pods cannot be listed") == 1
