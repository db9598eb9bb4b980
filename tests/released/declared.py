"""The part of the public surface that is read from declarations: flags, keys and signatures."""

import ast
import dataclasses
import enum
import inspect
import re
import tomllib
import typing
from importlib import import_module
from pathlib import Path

import click

import disagg_server
from disagg_server.cli.main import main
from disagg_server.planner import manifest
from disagg_server.planner.profile.model import Profile

PACKAGE = Path(disagg_server.__file__).parent


def installed_names():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    yield from (f"program {name}" for name in project["scripts"])
    yield from (f"extra {name}" for name in project["optional-dependencies"])


def commands():
    root = main.make_context("disagg-server", ["check"])
    yield from _parameters("disagg-server", root)
    for name in main.list_commands(root):
        yield name
        command = main.get_command(root, name)
        yield from _parameters(name, command.make_context(name, [], root, resilient_parsing=True))


def _parameters(name, context):
    for parameter in context.command.params:
        if isinstance(parameter, click.Argument):
            yield f"{name} {parameter.human_readable_name}"
            continue
        for flag in _spellings(parameter, context):
            yield f"{name} {flag}" + ("" if parameter.is_flag else " VALUE")
            for choice in getattr(parameter.type, "choices", ()):
                yield f"{name} {flag} {choice}"


def _spellings(option, context):
    """With hyphens and with underscores, if the command's parser takes both for this option."""
    for flag in (*option.opts, *option.secondary_opts):
        for spelling in {flag, flag.replace("_", "-"), flag[:2] + flag[2:].replace("-", "_")}:
            words = [spelling] if option.is_flag else [spelling, "value"]
            _, _, order = context.command.make_parser(context).parse_args(words)
            if option in order:
                yield spelling


def proxy_config_keys():
    models, sections, registries = (
        _module(f"common.config.{name}", f"config.{name}")
        for name in ("models", "sections", "registries")
    )
    yield from _keys(models.Settings)
    for section in sections.SECTIONS:
        yield from _keys(sections.SectionKeys, f"{section}.")
        yield from _keys(sections.RouterArgs, f"{section}.router.")
    yield from _keys(registries.MetadataServer, "(metadata server file) ")


def worker_config_keys():
    return _keys(_module("worker.engines.settings", "worker.settings").Settings)


def profile_fields():
    return _keys(Profile)


def _module(name, released_name):
    """Modules are private and may move, but this file must also run on the released code."""
    moved = (PACKAGE / f"{name.replace('.', '/')}.py").exists()
    return import_module(f"disagg_server.{name if moved else released_name}")


def _keys(model, prefix=""):
    """The keys of a pydantic or msgspec model, with nested keys and the words that each takes."""
    hints = typing.get_type_hints(model)
    for name in _field_names(model):
        yield prefix + name
        yield from _inside(hints[name], prefix + name)


def _field_names(model):
    return getattr(model, "model_fields", None) or getattr(model, "__struct_fields__", ())


def _inside(hint, key):
    if typing.get_origin(hint) is typing.Literal:
        yield from (f"{key} = {word}" for word in typing.get_args(hint))
    elif inspect.isclass(hint) and issubclass(hint, enum.Enum):
        yield from (f"{key} = {member.value}" for member in hint)
    elif _field_names(hint):
        yield from _keys(hint, key + ".")
    else:
        for argument in typing.get_args(hint):
            yield from _inside(argument, key)


def manifest_api():
    for name in manifest.__all__:
        public = getattr(manifest, name)
        yield name
        if issubclass(public, Exception):
            builtins = [base for base in public.__mro__ if base.__module__ == "builtins"]
            yield from (f"{name} is a {base.__name__}" for base in builtins[:-1])
            continue
        yield from _signature(name, public)
        if dataclasses.is_dataclass(public):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(public))
        for attribute, member in inspect.getmembers(public):
            if not attribute.startswith("_"):
                yield f"{name}.{attribute}"
                if inspect.isroutine(member):
                    yield from _signature(f"{name}.{attribute}", member)


def _signature(name, function):
    """A line for each promise, so that a new optional parameter changes none of them."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty]
    yield f"{name}() requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters, 1):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name}() takes {parameter.name}{default}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}() takes {parameter.name} in position {position}"


def source_strings():
    """Every string in the source. It shows that a name is still there, but not that it works."""
    nodes = _source_nodes()
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def named_in_source():
    """Environment variables, and error codes, some of which only a rare fault provokes."""
    yield from filter(re.compile(r"(DISAGG|TRTLLM)_[A-Z_]+").fullmatch, source_strings())
    codes = [n.value for n in _source_nodes() if isinstance(n, ast.keyword) and n.arg == "code"]
    yield from (code.value for code in codes if isinstance(code, ast.Constant))


def _source_nodes():
    for path in PACKAGE.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_bytes()))
