"""Small manifests, made around the part that a test is about."""

import textwrap

import yaml

from disagg_server.planner.manifest import Manifest

HEAD = "apiVersion: nvidia.com/v1alpha1\nkind: DynamoGraphDeployment\nmetadata:\n  name: small\n"


def deployment(**services):
    return HEAD + yaml.safe_dump({"spec": {"services": services}}, sort_keys=False, width=1000)


def worker(backend, *args, env=None, **keys):
    container = {"command": ["python3", "-m", f"dynamo.{backend}"], "args": ["--model", "m", *args]}
    if env:
        container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    return {"componentType": "worker", "extraPodSpec": {"mainContainer": container}} | keys


def one_worker(backend, *args, **keys):
    return Manifest(deployment(w=worker(backend, *args, **keys)))


def with_container(lines):
    """One worker with one GPU. Its container, given as YAML, is the end of the text."""
    services = """\
spec:
  services:
    w:
      componentType: worker
      resources: {limits: {gpu: "1"}}
      extraPodSpec:
        mainContainer:
"""
    return HEAD + services + textwrap.indent(textwrap.dedent(lines), " " * 10)


def container_text(manifest):
    return textwrap.dedent(manifest.text.partition("mainContainer:\n")[2])


def service(manifest, name="w"):
    found = next(
        each for each in yaml.safe_load_all(manifest.text) if "services" in each.get("spec", ())
    )
    return found["spec"]["services"][name]


def args(manifest, name="w"):
    """The arguments after the model."""
    return service(manifest, name)["extraPodSpec"]["mainContainer"]["args"][2:]
