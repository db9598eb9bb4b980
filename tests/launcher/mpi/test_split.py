import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.mpi.split import instance_of, split_world
from tests.launcher.mpi.job import section

GEN_ONLY = {"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1"}


def split(context, generation, environ=None, engine="sim"):
    data = {"context_servers": context, "generation_servers": generation}
    return split_world(parse_config(data, environ or {}).config, engine)


def layout(*args):
    return [(each.plan.address[1], each.index, list(each.ranks)) for each in split(*args)]


def test_each_instance_takes_the_next_run_of_ranks():
    found = layout(section(1, tensor_parallel_size=2), section(2, 3))
    assert found == [(1, 0, [0, 1]), (2, 1, [2]), (3, 2, [3])]


def test_an_instance_has_the_product_of_its_parallel_sizes():
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": "3", "context_parallel_size": 2}
    assert layout(section(1), section(2, **sizes)) == [(1, 0, [0]), (2, 1, list(range(1, 13)))]


def test_an_address_in_both_sections_counts_once_at_its_first_place():
    assert layout(section(1, 2), section(1, 3)) == [(1, 0, [0]), (2, 1, [1]), (3, 3, [2])]


def test_a_generation_only_benchmark_starts_what_its_config_lists():
    assert layout({"num_instances": 0}, section(2), GEN_ONLY) == [(2, 0, [0])]
    assert layout(section(1), section(2), GEN_ONLY) == [(1, 0, [0]), (2, 1, [1])]


@pytest.mark.parametrize(
    ("context", "generation", "message"),
    [
        (section(1), {"num_instances": 2}, "generation_servers.urls: is missing"),
        (section(1, 1), section(2), "127.0.0.1:1"),
        (section(1, tensor_parallel_size=2), section(1), "in both sections"),
        ({"urls": ["https://127.0.0.1:1"]}, section(2), "no TLS"),
        (section(1, engine="sim"), section(2, engine="cpu"), "different engines, cpu and sim"),
    ],
)
def test_what_cannot_be_started_is_refused(context, generation, message):
    with pytest.raises(StartupError, match=message):
        split(context, generation, engine=None)


@pytest.mark.parametrize("size", [2, 4])
def test_the_world_must_be_exactly_as_large(size):
    instances = split(section(1, pipeline_parallel_size=2), section(2))
    shares = r"\(2 for context-0, 1 for generation-0\)"
    with pytest.raises(StartupError, match=rf"size is {size}, but the config needs 3 {shares}"):
        instance_of(0, size, instances)
