"""`prefill` and `decode` mean what `context` and `generation` do, wherever a file names a role."""

import pytest
import yaml

from disagg_server.common.config.load import ConfigError, parse_config
from disagg_server.worker.engines.settings import read_worker_file

CONFIG = """
{context}_servers: {{urls: ["a:1"], router: load_balancing}}
{generation}_servers: {{urls: ["b:1", "b:2"]}}
schedule_style: {generation}_first
subagent_affinity_scope: {context}
{generation}_strip_message_history: true
bounded_replay_on_{generation}: true
disagg_cluster:
  cluster_uri: etcd://a:1
  minimal_instances: {{{context}_servers: 2, {generation}_servers: 3}}
proxy:
  kubernetes: {{{context}_service: one, {generation}_service: two}}
"""


@pytest.mark.parametrize("names", ["context generation", "prefill decode", "ctx gen"])
def test_every_name_gives_the_same_config(names):
    context, generation = names.split()
    loaded = parse_config(yaml.safe_load(CONFIG.format(context=context, generation=generation)))
    config = loaded.config
    assert loaded.warnings == []
    assert (config.context.urls, config.generation.num_instances) == (("http://a:1",), 2)
    assert config.context.worker_args == {"bounded_replay_on_generation": True}
    assert (config.schedule_style, config.gen_strip_message_history) == ("generation_first", True)
    assert config.subagent_affinity_scope == "context"
    assert config.disagg_cluster.minimal_instances.generation_servers == 3
    assert config.proxy.kubernetes.context_service == "one"


@pytest.mark.parametrize(
    "text",
    ["{%s}", "disagg_cluster: {cluster_uri: 'etcd://a:1', minimal_instances: {%s}}"],
)
def test_both_names_of_one_key_are_an_error(text):
    with pytest.raises(ConfigError, match=r"has both context_servers and prefill_servers.*Keep"):
        parse_config(yaml.safe_load(text % "context_servers: , prefill_servers: "))


def test_messages_use_the_files_name_for_a_section():
    with pytest.raises(ConfigError, match=r"^decode_servers\.num_instances: "):
        parse_config({"decode_servers": {"num_instances": "many"}})
    assert parse_config({"decode_servers": {"url": []}}).warnings[0].startswith("decode_servers.")


def test_context_parallelism_is_not_a_role():
    args = {"prefill_parallel_size": 2}
    assert parse_config({"context_servers": args}).config.context.worker_args == args


def test_a_workers_file_reaches_its_engine_with_tensorrt_llms_names(tmp_path):
    (file := tmp_path / "w.yaml").write_text(
        "disagg_cluster: {minimal_instances: {decode_servers: 2}}"
    )
    assert read_worker_file(file)["disagg_cluster"]["minimal_instances"] == {
        "generation_servers": 2
    }
