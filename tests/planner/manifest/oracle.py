"""What a manifest means, worked out with PyYAML and a real shell, and none of the editing code."""

import copy
import json
import re
import subprocess
from collections import Counter

import yaml

ALIASES = {
    "vllm": {"-tp": "--tensor-parallel-size"},
    "sglang": {
        **dict.fromkeys(["--tp-size", "--tensor-parallel-size"], "--tp"),
        **dict.fromkeys(["--dp-size", "--data-parallel-size", "--data-parallel"], "--dp"),
        **dict.fromkeys(["--ep-size", "--expert-parallel-size"], "--ep"),
        "--pipeline-parallel-size": "--pp-size",
    },
    "trtllm": {},
}


class Cluster:
    """Starts containers as Kubernetes would, with a `python3` that only notes its arguments."""

    def __init__(self, folder):
        self.folder = folder
        self._seen = {}
        stubs = {"python3": 'printf "%s\\0" "$@" >"$ARGV"', "tee": "", "mkdir": "", "cat": ""}
        for name, body in stubs.items():
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)

    def argv(self, container, env):
        words = [*container.get("command", ["/bin/sh", "-c"]), *container.get("args", [])]
        words = [re.sub(r"\$\((\w+)\)", lambda m: env.get(m[1], m[0]), word) for word in words]
        if not words[0].endswith("sh"):
            return words[1:]
        key = json.dumps([words, env])
        if key not in self._seen:
            noted = self.folder / "argv"
            noted.unlink(missing_ok=True)
            subprocess.run(
                ["/bin/" + words[0].rpartition("/")[2], *words[1:]],
                env=env | {"PATH": str(self.folder), "ARGV": str(noted)},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
            )
            self._seen[key] = noted.read_text().split("\0")[:-1]
        return self._seen[key]


class Reading:
    """`parts` are the deployment's services by name, and `rest` is all else in the file."""

    def __init__(self, text, cluster):
        self.text, self._cluster = text, cluster
        # Through JSON, so that nothing is shared between aliases.
        self.rest = json.loads(json.dumps(list(yaml.load_all(text, yaml.CSafeLoader))))
        (deployment,) = [d for d in self.rest if d and d["kind"] == "DynamoGraphDeployment"]
        self.name = deployment["metadata"].pop("name")
        self._spec = deployment["spec"]
        self.is_beta = "components" in self._spec
        if self.is_beta:
            self.parts = {part.pop("name"): part for part in self._spec.pop("components")}
        else:
            self.parts = self._spec.pop("services")
        self.backend = next(name for name in ALIASES if re.search(rf"dynamo\.{name}|/{name}", text))

    def workers(self):
        """Their names, by phase."""
        found = {}
        for name, part in self.parts.items():
            label = f"{part.get('type')} {part.get('subComponentType')} {name}".lower()
            if phase := re.search("prefill|decode|worker", label.replace("worker ", "")):
                found["prefill" if phase[0] == "prefill" else "decode"] = name
        return found

    def container(self, part):
        if self.is_beta:
            return next(c for c in part["podTemplate"]["spec"]["containers"] if c["name"] == "main")
        return part["extraPodSpec"]["mainContainer"]

    def flags(self, name):
        """Each flag with its values. The last use wins, and "" holds what comes before any."""
        part = self.parts[name]
        container = self.container(part)
        env = [*self._spec.get("envs", []), *part.get("envs", []), *container.get("env", [])]
        argv = self._cluster.argv(container, {e["name"]: e["value"] for e in env if "value" in e})
        values = []
        flags = {"": values}
        for word in argv:
            if word.startswith("-"):
                flag, *values = word.split("=", 1)
                flag = flag if "." in flag else flag.replace("_", "-")
                flags[ALIASES[self.backend].get(flag, flag)] = values
            else:
                values.append(word)
        return flags

    def gpus(self, name):
        """The pod's limit, and its request if it has one."""
        part = self.parts[name]
        resources = (self.container(part) if self.is_beta else part).get("resources", {})
        key = "nvidia.com/gpu" if self.is_beta else "gpu"
        return [(resources.get(side) or {}).get(key) for side in ("limits", "requests")]

    def untouched(self, name, *, sized, converted):
        """A worker without what the edit is about."""
        part = copy.deepcopy(self.parts[name])
        container = self.container(part)
        # A script's other commands and its pipe stay, as does the form of the arguments.
        for key in ("command", "args"):
            words = "\n".join(container.pop(key, []))
            container[key] = re.findall(r"2>&1|\| tee \S+|&&|\bexec\b|\bpython3\b", words)
        if converted:
            for key in ("replicas", "type", "subComponentType"):
                part.pop(key, None)
        if sized:
            part.pop("multinode", None)
            resources = (container if self.is_beta else part).setdefault("resources", {})
            for side in ("limits", "requests"):
                amounts = resources.setdefault(side, {})
                for each in (amounts, amounts.get("custom", {})):
                    for key in ("gpu", "nvidia.com/gpu", "rdma/ib"):
                        each.pop(key, None)
        return part


def overrides(flags):
    """Take TensorRT-LLM's overrides, of either form, out of the flags, as dotted keys."""

    def flat(value, prefix):
        if not isinstance(value, dict):
            return {prefix[:-1]: value}
        return {k: v for key in value for k, v in flat(value[key], f"{prefix}{key}.").items()}

    dotted = [flag for flag in flags if flag.startswith("--trtllm.")]
    assert not (dotted and "--override-engine-args" in flags)
    found = flat(json.loads(*flags.pop("--override-engine-args", ["{}"])), "")
    return found | {flag[9:]: yaml.safe_load(*flags.pop(flag)) for flag in dotted}


def lost_lines(before, after):
    return list(Counter(before.splitlines()) - Counter(after.splitlines()))
