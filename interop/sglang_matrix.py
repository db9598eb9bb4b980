"""SGLang's own kinds of request, and where its answers through the proxy are known to differ."""

import json
import uuid
from collections.abc import Callable
from dataclasses import replace

import httpx

from benchmarks.outcome import Json, Outcome
from disagg_server.common.core.request import CHAT, COMPLETIONS
from interop import matrix

_ENDS_WITH_ASSISTANT = [
    {"role": "user", "content": "Name three colours."},
    {"role": "assistant", "content": "The three colours are"},
]
# "<|im_start|>user\nWho are you?<|im_end|>\n<|im_start|>assistant\n"
_INPUT_IDS = [1, 4093, 198, 10576, 359, 346, 47, 2, 198, 1, 520, 9531, 198]
_PARIS = 7042  # the token " Paris"
# The tokens {" and "} and }]. SGLang's grammar for a call is loose, and this model would ramble.
_BRACKETS = {"39428": 20, "23597": 20, "31845": 20}

# Each is a kind of `matrix.KINDS`, and the fields to add to it.
_OWN: dict[str, tuple[str, Json]] = {
    "named tool": ("named tool", {"parallel_tool_calls": False, "logit_bias": _BRACKETS}),
    "rid": ("completion", {"rid": "new each time"}),
    "rid, n of 2": ("n of 2 in a chat", {"rid": "new each time"}),
    "input_ids": ("chat", {"input_ids": _INPUT_IDS}),
    "stop_regex": ("completion", {"stop_regex": "Paris is the l"}),
    "no_stop_trim": ("stop string", {"no_stop_trim": True}),
    "stop on the only token": ("one token", {"stop": " Paris"}),
    "stop token as the only token": ("one token", {"stop_token_ids": [_PARIS]}),
    "end of text first": ("chat", {"logit_bias": {"2": 100}}),
    "chat ending in an assistant message": ("chat", {"messages": _ENDS_WITH_ASSISTANT}),
    "continue_final_message": (
        "chat",
        {"messages": _ENDS_WITH_ASSISTANT, "continue_final_message": True},
    ),
    "regex": ("completion", {"regex": " (Rome|Lyon), (yes|no)"}),
    "bad regex": ("completion", {"regex": "("}),
    "routed_dp_rank 0": ("completion", {"routed_dp_rank": 0}),
    "routed_dp_rank 1": ("completion", {"routed_dp_rank": 1}),
    "priority and extra_key": ("completion", {"priority": 3, "extra_key": "tenant"}),
    "token ids": ("completion", {"return_token_ids": True}),
    "sglext ids": (
        "chat",
        {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True},
    ),
    "sglext ids, n of 2": ("n of 2 in a chat", {"return_output_ids_in_sglext": True}),
    "largest seed, n of 2": ("seeded sample", {"seed": 2**63 - 1, "n": 2}),
}
# These use fields of vLLM's that SGLang ignores, so they would prove nothing.
_VLLM_ONLY = ("reasoning", "prompt logprobs")
KINDS = tuple(kind for kind in matrix.KINDS | _OWN if kind not in _VLLM_ONLY)

# The kinds that also compare a field of their replies, or of their choices.
EXTENSIONS = {
    "rid": "id",
    "token ids": "token_ids",
    "sglext ids": "sglext",
    "sglext ids, n of 2": "sglext",
    "stop on the only token": "matched_stop",
    "stop token as the only token": "matched_stop",
}

# What SGLang itself refuses, besides `matrix.INVALID`.
REFUSED = ("bad regex",)

Rule = Callable[[Outcome, Outcome], bool]  # of the proxy's answer, and the plain server's


def _one_id(got: Outcome, plain: Outcome) -> bool:
    """SGLang gives each choice of a stream an id of its own."""
    return plain.error is None and plain.ids > 1 and got == replace(plain, ids=1)


def _error_as_status(got: Outcome, plain: Outcome) -> bool:
    """SGLang starts a stream whose first event is an error."""
    return plain.status == 200 and bool(plain.error) and got == Outcome(400, plain.error)


def _rank_dropped(got: Outcome, plain: Outcome) -> bool:
    """SGLang refuses a rank that it lacks, and the proxy passes on no client's rank."""
    answered = got.error is None and got.choices[0].text.startswith(" Paris")
    return answered and "out of range" in (plain.error or "")


_SEVERAL_CHOICES = (
    *("n of 3", "n of 2 in a chat", "beam search", "list of prompts", "list of token prompts"),
    *("list of prompts, n of 2", "list of prompts with echo", "rid, n of 2", "sglext ids, n of 2"),
    "largest seed, n of 2",
)
# By `matrix.name`. Each rule is in the table of differences in docs/engines.md.
DIFFERENCES: dict[str, Rule] = {
    **{f"{kind}, streamed": _one_id for kind in _SEVERAL_CHOICES},
    "bad regex, streamed": _error_as_status,
    "routed_dp_rank 1": _rank_dropped,
    "routed_dp_rank 1, streamed": _rank_dropped,
}


def forms(kind: str, model: str) -> list[Json]:
    """The kind's request, unstreamed and then streamed."""
    base, extra = _OWN.get(kind, (kind, {}))
    if "seed" in matrix.KINDS[base]:
        # Without a filter, what a seed gives depends on whether its batch has a greedy request,
        # and each of the proxy's health probes is one.
        extra = extra | {"top_k": 50}
    bodies = [body | extra for body in matrix.forms(base, model)]
    # SGLang aborts a stream's `rid` 2 s after its end, which would hit the next request to use it.
    return [body | {"rid": uuid.uuid4().hex} if "rid" in body else body for body in bodies]


def extension(http: httpx.Client, url: str, kind: str, body: Json) -> list[object]:
    """The values that a reply has for the kind's entry in `EXTENSIONS`, in order."""
    text = http.post(url + (CHAT if "messages" in body else COMPLETIONS), json=body).text
    parts = [json.loads(line[line.index("{") :]) for line in text.split("\n") if "{" in line]
    found = [each.get(EXTENSIONS[kind]) for part in parts for each in (part, *part["choices"])]
    found = [value for value in found if value]
    if EXTENSIONS[kind] == "id":
        return sorted(set(found))
    if EXTENSIONS[kind] == "sglext":  # with `n` above 1, SGLang adds an empty list that we do not
        return [{key: item for key, item in value.items() if item != []} for value in found]
    # A list in a stream is given piece by piece.
    return [item for value in found for item in (value if isinstance(value, list) else [value])]
