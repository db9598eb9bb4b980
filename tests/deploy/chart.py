"""The Helm chart, rendered by the real `helm`."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/disagg-server"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in CHART.parent.glob("examples/*")}


def helm(*arguments, values):
    command = [program("helm"), *arguments, CHART, "--values=-", "--namespace=llm"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


class Release:
    """The objects of a release named `r`."""

    def __init__(self, values):
        done = helm("template", "r", values=values)
        assert (done.returncode, done.stderr) == (0, "")
        found = [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]
        self._objects = {(each["kind"], each["metadata"]["name"]): each for each in found}
        assert len(self._objects) == len(found)

    def all(self, kind):
        return {name: each for (its_kind, name), each in self._objects.items() if its_kind == kind}

    def spec(self, kind, name):
        return self._objects[kind, f"r-{name}"]["spec"]

    def pod(self, name):
        return self.spec("Deployment", name)["template"]

    def container(self, name):
        [container] = self.pod(name)["spec"]["containers"]
        return container

    def file(self, name):
        [text] = self._objects["ConfigMap", f"r-{name}"]["data"].values()
        return text

    def config(self, name):
        return yaml.safe_load(self.file(name))
