"""Flags take hyphens or underscores, and either name of a role."""

import click
import pytest

from disagg_server.cli.main import COMMANDS, main


def parse(name, *args):
    parent = main.make_context("disagg-server", [name])
    command = main.get_command(parent, name)
    return command, command.make_context(name, list(args), parent, resilient_parsing=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_takes_hyphens_or_underscores(name):
    command, context = parse(name)
    options = [param for param in command.params if isinstance(param, click.Option)]
    flags = [(each, flag) for each in options for flag in each.opts if flag.startswith("--")]
    assert flags
    for option, flag in flags:
        for spelling in (flag.replace("_", "-"), "--" + flag[2:].replace("-", "_")):
            args = [spelling] if option.is_flag else [spelling, "a-b_c"]
            values, _, order = command.make_parser(context).parse_args(args)
            assert order[0] is option, spelling
            assert values[option.name] in (True, "a-b_c", ["a-b_c"])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_config_flag_has_the_same_names_in_every_command(name):
    names = {"-c", "--config", "--config_file"}
    for param in parse(name)[0].params:
        assert names.intersection(param.opts) in (set(), names)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("serve --server-role prefill", "server_role", "context"),
        ("serve --server_role=DECODE", "server_role", "generation"),
        ("serve --server_role CONTEXT", "server_role", "context"),
        ("disaggregated -s decode-first", "schedule_style", "generation_first"),
        ("dynamo-worker --task generation", "task", "decode"),
        ("dynamo-worker --task context_and_generation", "task", "prefill_and_decode"),
        ("manifest f --role ctx", "role", "prefill"),
        ("manifest f --target generation", "target", "decode"),
        ("profile --phase context", "phase", "prefill"),
    ],
)
def test_either_name_of_a_role(line, key, value):
    assert parse(*line.split())[1].params[key] == value
