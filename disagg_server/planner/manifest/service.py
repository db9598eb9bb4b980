"""One part of a deployment: a service in v1alpha1, a component in v1beta1."""

import re
from collections.abc import Callable
from functools import partial

from disagg_server.planner.manifest.commands import Command, command_at, commands_of
from disagg_server.planner.manifest.container import Container, named
from disagg_server.planner.manifest.document import Document, Where
from disagg_server.planner.manifest.values import ManifestError

_ENGINE = re.compile(
    r"(?:^| )(?:-m ?dynamo\.(vllm|sglang|trtllm)(?:\.main|\.worker|\.decode_worker)?"
    r"|-m ?(sglang)\.launch_server|\S*(vllm) serve)(?: |$)"
)
_MODEL_FLAG = re.compile(r"(?:^| )--model(?:[-_]path)?[ =]")


class Service:
    """One service of a deployment. Deleting any service invalidates its path in the document."""

    def __init__(self, document: Document, where: Where) -> None:
        self.document = document
        self.where = where
        self.is_component = isinstance(where[-1], int)
        self.name = str(self.get("name") if self.is_component else where[-1])
        self.main, self.container = self._containers()

    def get(self, *keys: str) -> object:
        return self.document.get((*self.where, *keys))

    @property
    def types(self) -> list[str]:
        keys = ("type",) if self.is_component else ("subComponentType", "componentType")
        return [str(self.get(key)).lower() for key in keys if self.get(key)]

    def is_a(self, kind: str) -> bool:
        """Whether it is the frontend, or the planner. Older files have no type for them."""
        if kind in self.types or self.name.lower() == kind:
            return True
        runs_it = any(re.search(rf"-m (dynamo\.)?{kind}", line) for line in _lines(self.main))
        return runs_it and not self.engine_name()

    def engine_name(self) -> str | None:
        return _engine_name(self.container)

    def launches(self) -> list[Callable[[], Command]]:
        """The commands that start the engine. A script may have one in each branch."""
        lines = _lines(self.container)
        found = [index for index, line in enumerate(lines) if _ENGINE.search(line)]
        found = found or [
            index
            for index, line in enumerate(lines)
            if _MODEL_FLAG.search(line) and (len(lines) == 1 or "python" in line)
        ]
        return [partial(command_at, self.container, index) for index in found]

    def label_as_decode(self) -> None:
        if self.is_component:
            self.document.set((*self.where, "type"), "decode")
            return
        if self.get("componentType") == "prefill":
            self.document.set((*self.where, "componentType"), "decode")
        self.document.set((*self.where, "subComponentType"), "decode")

    def rename(self, name: str) -> None:
        if self.is_component:
            self.document.set((*self.where, "name"), name)
        elif name != self.name:
            self.document.rename(self.where, name)

    def _containers(self) -> tuple[Container, Container]:
        """The main one, and the engine's. They differ where Dynamo runs as a sidecar."""
        spec = self.where[:-2]
        if self.is_component:
            pod: Where = (*self.where, "podTemplate", "spec")
            containers = (*pod, "containers")
            where = named(self.document, containers, "main") or (*containers, 0)
            shared: tuple[Where, ...] = ((*spec, "env"),)
        else:
            pod = (*self.where, "extraPodSpec")
            where = (*pod, "mainContainer")
            shared = ((*spec, "envs"), (*self.where, "envs"))
        main = Container(self.document, where, pod, (*shared, (*where, "env")))
        others = (
            Container(self.document, each, pod, ((*each, "env"),))
            for each in self.document.items((*pod, "containers"))
            if each != where
        )
        try:
            return main, main if _engine_name(main) else next(filter(_engine_name, others), main)
        except ManifestError as error:
            raise ManifestError(f"{self.name}: {error}") from None


def _lines(container: Container) -> list[str]:
    """Each command as a line to search. What a command only prints or quotes is left out."""
    lines = []
    for command in commands_of(container):
        texts = [each.text if len(each.text.split()) == 1 else "_" for each in command.arguments]
        lines.append("" if {"echo", "printf", "--help", "pgrep"} & {*texts} else " ".join(texts))
    return lines


def _engine_name(container: Container) -> str | None:
    found = next(filter(None, map(_ENGINE.search, _lines(container))), None)
    return found and found[found.lastindex or 0]
