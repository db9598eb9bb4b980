"""A DynamoGraphDeployment: its services, its backend, and which worker does what."""

import re
from functools import partial
from typing import cast

from disagg_server.planner.manifest.commands import command_at, commands_of
from disagg_server.planner.manifest.container import objects
from disagg_server.planner.manifest.document import Document
from disagg_server.planner.manifest.engines import ENGINES
from disagg_server.planner.manifest.engines.base import Engine
from disagg_server.planner.manifest.flags import Flag, Flags
from disagg_server.planner.manifest.service import Service
from disagg_server.planner.manifest.values import BackendName, ManifestError, Phase, Role

KIND = "DynamoGraphDeployment"
_HTTP_PORT = Flag("--http-port")


class Deployment:
    """The editable DynamoGraphDeployment object within a document."""

    def __init__(self, text: str, backend: BackendName | None, name: str | None) -> None:
        self.document = Document(text)
        found = objects(self.document, KIND)
        if not found:
            raise ManifestError(f"There is no document with `kind: {KIND}`.")
        if name is None and len(found) > 1:
            names = ", ".join(found)
            raise ManifestError(f"There are several deployments: {names}. Say which one is meant.")
        self.name = next(iter(found)) if name is None else name
        if self.name not in found:
            raise ManifestError(f"There is no deployment {name!r}, only {', '.join(found)}.")
        if not self.name:
            raise ManifestError("The deployment has no metadata.name.")
        self.where = found[self.name]
        self.api_version = str(self.document.get((*self.where, "apiVersion"), ""))
        if self.api_version not in ("nvidia.com/v1alpha1", "nvidia.com/v1beta1"):
            raise ManifestError(
                f"The apiVersion is {self.api_version!r}, not nvidia.com/v1alpha1 or v1beta1."
            )
        self.backend = backend or self._backend()
        if self.backend not in ENGINES:
            raise ManifestError(f"The backend {self.backend!r} is none of {', '.join(ENGINES)}.")

    def services(self) -> list[Service]:
        spec = (*self.where, "spec")
        places = self.document.items((*spec, "components")) or [
            (*spec, "services", name) for name in self.document.mapping((*spec, "services"))
        ]
        if not places:
            raise ManifestError("The deployment has no spec.services and no spec.components.")
        return [Service(self.document, where) for where in places]

    def service(self, name: str) -> Service:
        return next(service for service in self.services() if service.name == name)

    def engines(self, service: Service) -> list[Engine]:
        """One for each command that starts the service's engine."""
        if launches := service.launches():
            return [ENGINES[self.backend](service.container, launch) for launch in launches]
        raise ManifestError(
            f"{service.name}: no command in its container's command or args starts "
            f"dynamo.{self.backend} or has a --model, so its flags cannot be found."
        )

    def roles(self) -> dict[str, Role]:
        """The workers that run the language model, by name."""
        stated = {
            service.name: role
            for service in self._engine_services()
            if (role := self._role(service)) in ("prefill", "decode", "worker")
        }
        if not stated:
            raise ManifestError("The deployment has no worker.")
        # With nothing to hand over to it, a decode worker does both phases.
        other: Role = "decode" if "prefill" in stated.values() else "aggregated"
        return {name: "prefill" if role == "prefill" else other for name, role in stated.items()}

    def workers(self, role: Phase | None) -> list[Service]:
        """An aggregated worker counts as a decode worker, as it does for Dynamo."""
        if role not in (None, "prefill", "decode"):
            raise ManifestError(f"The role must be prefill or decode, not {role!r}.")
        roles = self.roles()
        wanted = {None: roles.values(), "prefill": ["prefill"], "decode": ["decode", "aggregated"]}
        if found := [each for each in self.services() if roles.get(each.name) in wanted[role]]:
            return found
        others = ", ".join(f"{name} ({each})" for name, each in roles.items())
        raise ManifestError(f"The deployment has no {role} worker, only {others}.")

    def frontend_flags(self) -> list[Flags]:
        return [
            Flags(partial(command_at, service.main, index), [_HTTP_PORT])
            for service in self.services()
            if service.is_a("frontend")
            for index in range(len(commands_of(service.main)))
        ]

    def port(self) -> int | None:
        uses = [use.value for flags in self.frontend_flags() if (use := flags.last(_HTTP_PORT))]
        frontends = [service for service in self.services() if service.is_a("frontend")]
        values = uses or [service.main.variables().get("DYN_HTTP_PORT") for service in frontends]
        if not values or values[0] is None:
            return None
        if not re.fullmatch(r"[0-9]{1,5}", values[0]) or not 0 < int(values[0]) < 65536:
            raise ManifestError(f"The frontend's port is {values[0]!r}, which is no port number.")
        return int(values[0])

    def _engine_services(self) -> list[Service]:
        return [
            service
            for service in self.services()
            if not service.is_a("frontend") and not service.is_a("planner")
            if {"worker", "prefill", "decode"} & {*service.types} or service.launches()
        ]

    def _role(self, service: Service) -> str | None:
        """By its type, else by its flags, else by its name."""
        mode = self.engines(service)[0].mode() if service.launches() else None
        for said in (*service.types, mode):
            if said in ("prefill", "decode", "encode"):
                return said
        named = re.findall(r"prefill|decode|encode|processor", service.name.lower())
        if len(named) == 1 and mode is None:
            return str(named[0])
        # A router may be typed as a worker too.
        is_other = not service.launches() and any(each.launches() for each in self.services())
        return None if is_other else "worker"

    def _backend(self) -> BackendName:
        """By what the workers run, else by the deployment's word, else by images and names."""
        services = self._engine_services()
        if not services:
            raise ManifestError("The deployment has no worker.")
        found = {name for service in services if (name := service.engine_name())}
        if not found and (said := self.document.get((*self.where, "spec", "backendFramework"))):
            found = {str(said)}
        if not found:
            get = self.document.get
            clues = " ".join(
                f"{each.name} {get((*each.container.where, 'image'))}" for each in services
            )
            clues = re.sub(r"tensorrt[-_]?llm", "trtllm", clues.lower())
            found = {name for name in ENGINES if name in clues}
        if len(found) != 1:
            why = f"the workers mix {' and '.join(sorted(found))}" if found else "nothing names one"
            raise ManifestError(f"The backend cannot be told, since {why}. Give the backend.")
        return cast(BackendName, found.pop())
