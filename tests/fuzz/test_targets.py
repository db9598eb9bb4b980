import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg_server.common.core.sse import event_data
from disagg_server.proxy.pipeline.relay import Relay
from tests.fuzz import targets
from tests.fuzz.targets import STREAMS, TARGETS, pieces

thorough = settings(max_examples=300)
splits = st.lists(st.integers(1, 100), min_size=1, max_size=5)
_SCRAPS = [b"", b"\r", b"\n", b"\n\n", b"0", b'"', b"[]", b"{}", b"null", b"data:", b" ", b"\xff"]
edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 5), st.sampled_from(_SCRAPS)), max_size=3
)

# What atheris has found.
FINDINGS = [
    ("relay", b'data: {"choices":[{"text":"a\xff"}]}\n\n'),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
@thorough
@given(st.data(), edits, splits)
def test_any_damage_in_any_pieces(name, choices, edits, sizes):
    target, seeds = TARGETS[name]
    data = choices.draw(st.sampled_from(seeds))
    for where, length, scrap in edits:
        at = int(where * len(data))
        data = data[:at] + scrap + data[at + length :]
    target(data, sizes)


@pytest.mark.parametrize(("name", "data"), FINDINGS)
@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_findings(name, data, size):
    TARGETS[name][0](data, [size])


@thorough
@given(splits, st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_a_good_stream_reads_the_same_in_any_pieces(sizes, newline):
    def relayed(reads):
        class Sink:
            events = b""

            def write(self, events, usage_chunk=None):
                self.events += events

            end = write

        relay = Relay(targets._REQUEST, sink := Sink(), None, 1000, hide_ids=True)
        assert any(map(relay.feed, reads))
        relay.end()
        said = relay.transcript()
        return [data for _, data in event_data(sink.events)], said.text, said.ids.tolist()

    whole = relayed([STREAMS[0][:-14], STREAMS[0][-14:]])
    assert (len(whole[0]), *whole[1:]) == (5, "HiHiHi", [1, 1, 1])
    assert relayed(pieces(STREAMS[0].replace(b"\n", newline), sizes))[0] == whole[0]
