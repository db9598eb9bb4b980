import pytest

from disagg_server.common.core.roles import parse_role


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("context", ["context", "ctx", "prefill", "CONTEXT", "Prefill"]),
        ("generation", ["generation", "gen", "decode", "GEN", "Decode"]),
        (None, ["", "both", "prefil", "decoder"]),
    ],
)
def test_names_of_a_role(role, names):
    assert [parse_role(name) for name in names] == [role] * len(names)
