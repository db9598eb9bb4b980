"""Options that several commands share, under TensorRT-LLM's spellings."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from disagg_server.common.logs import FORMAT_VARIABLE, LEVELS
from disagg_server.worker.engines.flags import ENGINES

Command = TypeVar("Command", bound=Callable[..., None])


def config_option(*, required: bool, help: str) -> Callable[[Command], Command]:
    return click.option(
        "-c",
        "--config",
        "--config_file",
        "config_file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        required=required,
        help=help,
    )


def engine_option(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--engine",
        type=click.Choice(ENGINES, case_sensitive=False),
        help="trtllm runs TensorRT-LLM, torch runs a transformers model on one GPU or the CPU, "
        f"cpu runs a small model without torch, and sim needs no model. {default}",
    )


def metadata_server_option(*short: str, help: str) -> Callable[[Command], Command]:
    return click.option(
        *short,
        "--metadata_server_config_file",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help=help,
    )


def log_level_option(default: str) -> Callable[[Command], Command]:
    return click.option(
        "-l",
        "--log_level",
        type=click.Choice(list(LEVELS), case_sensitive=False),
        metavar="LEVEL",
        default=default,
        show_default=True,
        help=f"One of {', '.join(LEVELS)}.",
    )


def log_format_option() -> Callable[[Command], Command]:
    def apply(_context: click.Context, _option: click.Parameter, format: str) -> None:
        os.environ[FORMAT_VARIABLE] = format

    return click.option(
        "--log_format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        envvar=FORMAT_VARIABLE,
        show_default=True,
        show_envvar=True,
        expose_value=False,
        callback=apply,
        help="json writes one object on each line.",
    )


def report_addr_option(when: str) -> Callable[[Command], Command]:
    return click.option(
        "--report_addr",
        type=click.Path(dir_okay=False, path_type=Path),
        help=f"Write the proxy's host:port to this file {when}.",
    )
