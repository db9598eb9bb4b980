import json
from pathlib import Path

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.planner.profile.file import read_profile, write_profile
from disagg_server.planner.profile.launch import facts_of, kept_args

VERSION_1 = Path(__file__).with_name("profile_v1.json")
TEXT = VERSION_1.read_text()


def test_version_1_is_read_and_written_with_every_field(tmp_path):
    profile = read_profile(VERSION_1)
    assert (profile.worker.layout, profile.worker.kv_tokens) == ("tp1", 32768)
    assert profile.prefill[1].first_token_seconds == 0.5528
    write_profile(profile, tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(TEXT)
    assert [path.name for path in tmp_path.iterdir()] == ["again.json"]


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace('"gpus": 1', '"gpus": "1", "from_a_later_release": {}').encode(),
        TEXT.replace('"version": 1', '"version": 1.0').encode(),
    ],
    ids=["mark", "utf-16", "new field", "float"],
)
def test_other_spellings_mean_the_same(tmp_path, raw):
    (tmp_path / "p").write_bytes(raw)
    assert read_profile(tmp_path / "p") == read_profile(VERSION_1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"format": "disagg-server-profile", "version": 2}', "version 2.*up to 1. Upgrade"),
        (TEXT.replace('"version": 1,', ""), "version: must be 1"),
        (TEXT[:300], r"line \d+: is not JSON"),
        ("[]", "is not a profile"),
        ("[" * 100_000, "is not JSON"),
        (TEXT.replace("0.0374", "NaN"), r"prefill\[0\].first_token_seconds"),
        (TEXT.replace("0.0411", "0"), r"decode\[1\].inter_token_seconds"),
        (TEXT.replace('"gpus": 1', '"gpus": true'), "worker.gpus"),
        (TEXT.replace('"gpus": 1', '"gpus": 1, "gpus": 2'), "gpus: is set twice"),
        (json.dumps(json.loads(TEXT) | {"prefill": [], "decode": []}), "no measurements"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, problem):
    (tmp_path / "p").write_text(text)
    with pytest.raises(StartupError, match=f"/p: .*{problem}"):
        read_profile(tmp_path / "p")


def test_only_the_arguments_that_set_the_speed_are_kept():
    kept = kept_args(
        {
            "env_overrides": {"HF_TOKEN": "secret"},
            "max_batch_size": "secret",
            "tensor_parallel_size": 4,
            "enable_attention_dp": "true",
            "kv_cache_config": {"max_tokens": "9000", "salt": "secret"},
            "sim": {"decode_tokens_per_second": float("inf")},
        }
    )
    assert kept == {
        "tensor_parallel_size": 4,
        "enable_attention_dp": True,
        "kv_cache_config": {"max_tokens": 9000},
        "sim": {"decode_tokens_per_second": 1e12},
    }
    assert facts_of(kept) == {"gpus": 4, "parallelism": "dep", "kv_tokens": 9000}


@pytest.mark.parametrize(
    ("key", "size", "layout"),
    [
        ("pipeline_parallel_size", 2, (8, "mixed")),
        ("moe_expert_parallel_size", 2, (4, "mixed")),
        ("moe_expert_parallel_size", 4, (4, "tep")),
    ],
)
def test_a_mix_is_not_taken_for_a_plain_kind(key, size, layout):
    facts = facts_of({"tensor_parallel_size": 4, key: size})
    assert (facts["gpus"], facts["parallelism"]) == layout
