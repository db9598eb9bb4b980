import pytest

from disagg_server.common.core.handoff_ids import new_disagg_request_id


@pytest.mark.parametrize("node_id", [None, 0, 255])
def test_ids_in_a_row_never_share_a_transfer_tag(node_id):
    ids = [new_disagg_request_id(node_id) for _ in range(4096)]
    assert len({id & 0xFFF for id in ids}) == 4096
    assert {id >> 62 for id in ids} == {1}
    assert node_id is None or {id >> 54 & 0xFF for id in ids} == {node_id}
