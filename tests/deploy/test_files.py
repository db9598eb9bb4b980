"""The deployment files agree with each other, with the proxy, and with the manual."""

import re
from pathlib import Path

import yaml

from disagg_server.common.config.kubernetes import KubernetesSettings
from disagg_server.common.config.load import load_config, parse_config
from disagg_server.common.config.shared_state import store_address

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
MANIFESTS = {
    (found["kind"], found["metadata"]["name"]): found
    for path in (ROOT / "deploy/kubernetes").glob("*.yaml")
    for found in yaml.safe_load_all(path.read_text())
    if "metadata" in found
}
LAST_EVENTS_SECONDS = 2


def settings_in(path):
    loaded = load_config(ROOT / path, {"STORE_PASSWORD": "password"})
    assert loaded.warnings == []
    return loaded.config.proxy


def time_to_stop(settings):
    assert settings.drain_timeout >= settings.request_timeout
    return settings.shutdown_grace + settings.drain_timeout + LAST_EVENTS_SECONDS


def test_compose_fits_its_proxies_config():
    settings = settings_in("deploy/compose/proxy.yaml")
    proxies = [service for name, service in COMPOSE.items() if name.startswith("proxy-")]
    assert len(proxies) == settings.replicas
    for service in proxies:
        assert int(service["stop_grace_period"].removesuffix("s")) >= time_to_stop(settings)
    haproxy = (ROOT / "deploy/compose/haproxy.cfg").read_text()
    assert int(re.search(r"timeout server (\d+)s", haproxy)[1]) > settings.request_timeout


def test_compose_gives_the_proxies_their_stores_address_and_password():
    store = store_address(settings_in("deploy/compose/proxy.yaml").shared_state)
    command = COMPOSE[store.host]["command"]
    password = command[command.index("--requirepass") + 1]
    assert COMPOSE["proxy-1"]["environment"]["STORE_PASSWORD"] == password
    assert store.password.get_secret_value() == "password"


def test_compose_publishes_only_the_balancer_and_on_loopback():
    published = {name: service["ports"] for name, service in COMPOSE.items() if "ports" in service}
    assert published == {"balancer": ["${PUBLISH:-127.0.0.1:8000}:8000"]}


def test_the_manifests_fit_their_proxies_config():
    settings = settings_in("deploy/kubernetes/config/proxy.yaml")
    deployment = MANIFESTS["Deployment", "disagg-proxy"]["spec"]
    assert deployment["replicas"] == settings.replicas
    assert deployment["template"]["spec"]["terminationGracePeriodSeconds"] >= time_to_stop(settings)
    for name in (settings.kubernetes.context_service, settings.kubernetes.generation_service):
        ports = MANIFESTS["Service", name]["spec"]["ports"]
        assert settings.kubernetes.port_name in [port["name"] for port in ports]
        pod = MANIFESTS["Deployment", name]["spec"]["template"]["spec"]
        sleep = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert pod["terminationGracePeriodSeconds"] > sleep


def test_the_manual_has_every_key_and_an_example_that_loads():
    manual = (ROOT / "docs/reference/membership.md").read_text()
    assert [key for key in KubernetesSettings.model_fields if f"`{key}`" not in manual] == []
    [example] = re.findall(r"```yaml\n(proxy:\n  kubernetes:.*?)```", manual, re.DOTALL)
    assert parse_config(yaml.safe_load(example)).config.proxy.kubernetes is not None


def test_the_manifests_keep_the_names_and_selectors_that_users_have_applied():
    """A Deployment's selector cannot be changed, and a Service's must match the running pods."""
    for name in ("disagg-proxy", "disagg-context", "disagg-generation"):
        labels = {"app.kubernetes.io/name": name}
        assert MANIFESTS["Service", name]["spec"]["selector"] == labels
        assert MANIFESTS["Deployment", name]["spec"]["selector"] == {"matchLabels": labels}
    others = {kind for kind, name in MANIFESTS if name == "disagg-proxy"} - {
        "Service",
        "Deployment",
    }
    assert others == {"ServiceAccount", "Role", "RoleBinding", "PodDisruptionBudget"}
