"""Which model each worker belongs to, from the names that it lists."""

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.proxy.membership.grouping import Grouping
from disagg_server.proxy.membership.probes import Description, Listing


def place(grouping, text, root=lambda word: None):
    """`text` is the context workers, a slash, and the generation workers.

    Each is its names, `-` if it lists none, or `?` if it has not answered.
    """
    words = {
        (f"http://{role}-{number}:1", role): word
        for role, part in zip(("context", "generation"), text.split("/"), strict=True)
        for number, word in enumerate(part.split())
    }
    found = {
        key: Description("vllm", Listing(frozenset(word.strip("-")), root(key[0]), frozenset()))
        for key, word in words.items()
        if word != "?"
    }
    revisions = {url: "default" for url, _ in words}
    placement = grouping.place(found, revisions, complete="?" not in text, at_start=False)
    assert placement.pools.keys() | placement.problems.keys() == found.keys()
    models = [placement.pools[key].model or "-" if key in placement.pools else "!" for key in found]
    return " ".join(models) + " strict" * grouping.strict, placement.warnings


# The workers at each step, with the models that they are then in. `!` is none.
STORIES = {
    "one model": "a / a a = a a a",
    "two models": "a b / b a = a b b a strict",
    "names that overlap": "a / b ab = a a a",
    "no names": "- / - = - -",
    "one that does not say": "a / - = a a",
    "one that does not say, among two models": "a b / - a = a b ! a strict",
    "a name for each role": "a / b b = b b b",
    "not before all have answered": "a / b ? = ! !; a / b b = b b b; a ? / b b = b b b",
    "the last to answer tells them apart": "a / b ? = ! !; a / b a = a b a strict",
    "a later worker tells them apart": "a / b = b b; a b / b = a b b strict",
    "the roles join one after the other": "a / = a; a / b = a a",
    "a name that both roles have had": "a / a = a a; a / b = a b strict",
    "one model after the other": "a / a = a a; b / b = b b strict",
    "strict for good": "a b / a b = a b a b strict; a / a = a a strict",
    "a model keeps its name": "b / b = b b; ab / ab = b b",
}
LISTED = {
    "strict from the start": "a / a = a a strict",
    "never merged": "a / b = a b strict",
    "workers that do not say": "- / - = a a strict",
}


@pytest.mark.parametrize("name", STORIES | LISTED)
def test_who_belongs_where(name):
    grouping = Grouping(parse_config({"proxy": {"models": ["a"] * (name in LISTED)}}).config)
    for step in (STORIES | LISTED)[name].split("; "):
        workers, wanted = step.split(" = ")
        assert place(grouping, workers)[0] == wanted, step


@pytest.mark.parametrize(
    ("context", "generation", "warned"), [("/m/8b", "/m/70b", True), ("org/8b", "/mnt/8b/", False)]
)
def test_one_name_for_two_checkpoints_is_warned_of(context, generation, warned):
    grouping = Grouping(parse_config({}).config)
    _, warnings = place(grouping, "a / a", lambda url: context if "context" in url else generation)
    assert ["2 different checkpoints" in warning for warning in warnings] == [True] * warned
