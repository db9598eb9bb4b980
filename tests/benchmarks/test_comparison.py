"""The comparison of `scripts/interop` fails unless equal answers prove something."""

import httpx
import pytest

from interop import matrix
from interop.comparison import Comparison

ANSWER = 200, {"choices": [{"index": 0, "text": " Paris", "finish_reason": "stop"}]}
OTHER = 200, {"choices": [{"index": 0, "text": " Rome", "finish_reason": "stop"}]}
REFUSAL = 400, {"error": {"message": "No."}}
CRASH = 500, {"error": {"message": "No."}}
EMPTY = 200, {"choices": []}


@pytest.mark.parametrize(
    ("kind", "proxy", "plain", "problem"),
    [
        ("completion", ANSWER, ANSWER, None),
        ("completion", ANSWER, OTHER, "the answers differ"),
        ("completion", REFUSAL, REFUSAL, "neither server answered"),
        ("completion", EMPTY, EMPTY, "neither server answered"),
        ("logprobs", ANSWER, ANSWER, "no logprob_tokens"),
        ("bad temperature", REFUSAL, REFUSAL, None),
        ("bad temperature", ANSWER, ANSWER, "should refuse"),
        ("bad temperature", CRASH, CRASH, "should refuse"),
        ("echo", REFUSAL, REFUSAL, None),
        ("echo", ANSWER, ANSWER, "should refuse"),
    ],
)
def test_only_the_listed_kinds_pass_with_an_error(kind, proxy, plain, problem):
    def reply(request):
        status, body = proxy if request.url.path.startswith("/proxy") else plain
        return httpx.Response(status, json=body)

    with httpx.Client(transport=httpx.MockTransport(reply), base_url="http://127.0.0.1") as http:
        comparison = Comparison(http, "/plain", refused=["echo"])
        got = comparison.answer("/proxy", kind, next(matrix.forms(kind, "model")))

    with pytest.raises(SystemExit) as ended:
        comparison.finish()
    assert ended.value.code == (got is None) == (problem is not None)
    assert all(problem in found for found in comparison.problems)
