import multiprocessing
import os

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import StartupError
from disagg_server.planner.parallel import run_all
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.study import Study
from tests.planner.build import chats, scenario
from tests.planner.profiles import curves


def test_findings_and_progress_do_not_depend_on_jobs():
    policies = ["round_robin", "kv_cache_aware", "trtllm_old"]
    study = Study(scenario({"num_instances": 2}), chats(), policies, target=1)
    steps = []
    alone = study.run(1, lambda: steps.append(1))
    assert study.run(2, lambda: steps.append(2)) == alone
    assert steps.count(1) == steps.count(2) == study.steps
    assert [finding.policy for finding in alone] == policies
    assert alone[1].capacity > alone[0].capacity > 0


def test_a_profile_can_be_sent_to_other_processes():
    profiled = Scenario.of(parse_config({}).config, profiles=[curves()])
    study = Study(profiled, chats(), ["round_robin", "load_balancing"], target=None)
    assert study.run(2) == study.run(1)


def die(progress):
    os._exit(1)


def test_a_process_that_dies_is_an_error():
    before = set(multiprocessing.active_children())
    with pytest.raises(StartupError, match="lower --jobs"):
        run_all([die, die], 2, lambda: None)
    assert set(multiprocessing.active_children()) <= before
