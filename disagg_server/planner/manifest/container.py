"""What a container is given: its environment, and the files that the manifest itself holds."""

import posixpath
import re
from dataclasses import dataclass
from typing import Any

from disagg_server.planner.manifest.document import Document, Where

# None is the value of a variable that is set outside the manifest, as from a Secret.
Variables = dict[str, str | None]

_VARIABLE = re.compile(r"\$\((\w+)\)|\$(\w+)|\$\{(\w+)(?::?[-=]([^}$]*)|:?\?[^}]*)?\}|\$[({]|`")


@dataclass(frozen=True)
class Container:
    """One container of a pod: its environment variables and mounted files."""

    document: Document
    where: Where
    pod: Where
    env_lists: tuple[Where, ...]  # the later ones win

    def variables(self) -> Variables:
        get = self.document.get
        found: Variables = {}
        for source in self.document.items((*self.where, "envFrom")):
            prefix = get((*source, "prefix"), "")
            if data := self._config_map(get((*source, "configMapRef", "name"))):
                for key, value in self.document.mapping(data).items():
                    found[f"{prefix}{key}"] = str(value)
        for entry in self.env_entries():
            value = get((*entry, "value"))
            reference = self.document.mapping((*entry, "valueFrom", "configMapKeyRef"))
            if data := self._config_map(reference.get("name")):
                value = get((*data, str(reference.get("key"))))
            found[str(get((*entry, "name")))] = None if value is None else expand(str(value), found)
        return found

    def env_entries(self) -> list[Where]:
        return [entry for each in self.env_lists for entry in self.document.items(each)]

    def mounted(self, path: str) -> Where | None:
        """The entry of a ConfigMap in this manifest that the container sees at `path`."""
        get = self.document.get
        path = posixpath.normpath(posixpath.join(str(get((*self.where, "workingDir"), "/")), path))
        for mount in self.document.items((*self.where, "volumeMounts")):
            folder = posixpath.join("/", str(get((*mount, "mountPath"))))
            inside = posixpath.relpath(path, folder)
            name = posixpath.normpath(posixpath.join(str(get((*mount, "subPath"), "")), inside))
            volume = named(self.document, (*self.pod, "volumes"), get((*mount, "name")))
            if volume is None or inside.startswith(".."):
                continue
            for item in self.document.items((*volume, "configMap", "items")):
                if get((*item, "path")) == name:
                    name = str(get((*item, "key")))
                    break
            data = self._config_map(get((*volume, "configMap", "name")))
            if data and isinstance(get((*data, name)), str):
                return (*data, name)
        return None

    def _config_map(self, name: Any) -> Where | None:
        found = objects(self.document, "ConfigMap").get(name) if isinstance(name, str) else None
        return found and (*found, "data")


def objects(document: Document, kind: str) -> dict[str, Where]:
    """The manifest's Kubernetes objects of a kind, by name. `kubectl get` puts them in a List."""
    return {
        str(document.get((*each, "metadata", "name")) or ""): each
        for top in document.items(())
        for each in (top, *document.items((*top, "items")))
        if document.get((*each, "kind")) == kind
    }


def named(document: Document, where: Where, name: Any) -> Where | None:
    found = (item for item in document.items(where) if document.get((*item, "name")) == name)
    return next(found, None)


def expand(text: str, variables: Variables, quotes: str | None = None) -> str | None:
    """Kubernetes replaces `$(NAME)`. A shell, if there are `quotes`, replaces `$NAME` too.

    None if the result depends on something that is not in the manifest.
    """
    result, at = "", 0
    for found in _VARIABLE.finditer(text):
        by_shell = quotes is not None and quotes[found.start()] != "'"
        value = None
        if found[1]:
            value = variables.get(found[1])
        elif by_shell:
            value = variables.get(found[2] or found[3] or "", found[4])
        if value is None:
            return None
        result, at = result + text[at : found.start()] + value, found.end()
    return result + text[at:]


def without_variables(text: str) -> str:
    """Replace each variable by a number of equal length, which is valid JSON but no valid size."""
    return _VARIABLE.sub(lambda found: "-9".ljust(len(found[0]), "9")[: len(found[0])], text)
