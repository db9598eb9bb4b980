from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from disagg_server.common.core.sse import Framer, event, event_data

payloads = st.lists(st.text('ab{}": é', min_size=1).map(str.strip).filter(bool), max_size=8)


@given(payloads, st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, 200)))
def test_any_split_gives_the_same_whole_events(items, newline, cuts):
    stream = "".join(f"data: {item}{newline}{newline}" for item in items).encode()
    edges = [0, *sorted(cuts), len(stream) + 200]
    framer, found = Framer(1000), []
    for start, end in pairwise(edges):
        events = framer.feed(stream[start:end])
        assert events == b"" or events.endswith(b"\n\n")
        found += [data.decode() for _, data in event_data(events)]
    assert found == items
    assert framer.rest().strip() == b""


def test_comments_names_and_several_data_lines():
    events = b": hi\n\nevent: x\ndata: [1,\ndata:2]\n\n"
    assert [data for _, data in event_data(events)] == [None, b"[1,\n2]"]


def test_indented_json_stays_one_event():
    assert event(b'{\r\n\n "a": 1}') == b'data: { "a": 1}\n\n'
