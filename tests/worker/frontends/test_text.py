"""Text from tokens, however they fall across characters and stop strings."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.cpu.download import fetch_model
from disagg_server.worker.engines.sim.model import WORDS, SimTokenizer
from disagg_server.worker.frontends.text import Detokenizer, StopStrings
from tests.support.tiny_models import write_model


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback", "sim"])
def tokenizer(request, tmp_path_factory):
    if request.param == "sim":
        return SimTokenizer()
    if request.param == "byte-level":
        return HubTokenizer(fetch_model(DEFAULT_MODEL))
    return HubTokenizer(write_model(tmp_path_factory.mktemp("text") / "model", "f32-untied"))


@given(st.text("ab  \né世界語🌍🧑", min_size=1, max_size=30), st.integers(0, 100))
@example(" a b", 0)
@example("🌍世界🌍世界🌍", 9)
def test_pieces_are_whole_characters_and_add_up(tokenizer, text, cut):
    ids = tokenizer.encode("x" + text, add_special_tokens=True)
    cut = 1 + cut % len(ids)  # the prompt may end inside a character
    prompt, output = ids[:cut], ids[cut:]
    whole_prefixes = (
        tokenizer.decode(ids[:n], skip_special_tokens=True) for n in range(cut, -1, -1)
    )
    delivered = next(prefix for prefix in whole_prefixes if "\ufffd" not in prefix)
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    pieces = "".join(map(detokenizer.add, output))
    assert "\ufffd" not in pieces
    assert delivered + pieces == "x" + text


def test_half_a_character_is_given_up_at_the_end(tokenizer):
    prompt = tokenizer.encode("a", add_special_tokens=True)
    ids = tokenizer.encode("a🧑", add_special_tokens=True)
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    assert detokenizer.add(ids[len(prompt)]) == ""
    assert detokenizer.flush() == "\ufffd"


@given(
    st.lists(st.text("abc", max_size=4), max_size=10),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_stop_strings_cut_the_same_however_the_text_is_split(pieces, stops):
    whole = "".join(pieces)
    expected = whole, None
    for end in range(len(whole) + 1):
        if found := [stop for stop in stops if whole[:end].endswith(stop)]:
            stop = max(found, key=len)
            expected = whole[: end - len(stop)], stop
            break
    matcher, sent, stop = StopStrings(stops, include_stop=False), "", None
    for piece in pieces:
        text, stop = matcher.add(piece)
        sent += text
        if stop:
            break
    assert (sent + matcher.flush(), stop) == expected


@given(st.lists(st.text() | st.sampled_from([word.decode() for word in WORDS])))
def test_the_sim_tokenizer_round_trips_any_text(parts):
    tokenizer, text = SimTokenizer(), "".join(parts)
    ids = tokenizer.encode(text, add_special_tokens=True)
    assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_a_prompt_that_ends_in_a_replacement_character_is_not_repeated(tokenizer):
    prompt = tokenizer.encode("x\ufffd", add_special_tokens=True)
    (token,) = tokenizer.encode("x\ufffda", add_special_tokens=True)[len(prompt) :]
    assert Detokenizer(tokenizer, prompt, skip_special_tokens=True).add(token) == "a"
