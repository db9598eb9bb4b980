"""The requests that continue a cut stream: one for each plan, until a plan holds."""

from functools import partial

from msgspec import convert
from msgspec.structs import replace

from disagg_server.common.core.bounded import may_have_more_values
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, is_set, value
from disagg_server.common.core.reply import prompt_counts, usage_of
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Dialect, SequentialDialect
from disagg_server.proxy.pipeline.downstream import Sink
from disagg_server.proxy.pipeline.relay import Relay
from disagg_server.proxy.pipeline.resume.plan import DIVERGED, Plan, diverged
from disagg_server.proxy.pipeline.resume.planner import Planner, Way, Workers
from disagg_server.proxy.pipeline.resume.splice import Splice, check_prompt_ids

_MAX_CHAT_VALUES = 1 << 19  # continuing a chat parses its messages
_LIMITS = ("max_tokens", "max_completion_tokens")


class Resumption:
    """The state of one resumed stream, however often it is cut."""

    # Set at each cut.
    _workers: Workers
    _planner: Planner
    _ways: list[Way]  # that have not been tried
    _splice: Splice  # of the plan that is being tried

    def __init__(
        self, request: Request, sink: Sink, first: Relay, dialect: Dialect, default: int | None
    ) -> None:
        """`default` is the first worker's limit for a text completion that names none."""
        assert first.first_chunk is not None
        self.request = request
        self._sink = sink
        self._dialect = dialect
        self._default = default
        self._identity = first.first_chunk
        self.context = first.context or {}  # a context worker's reply to the original request
        self.said = first.transcript()  # each splice adds what it passes on
        self._sampled = False  # a replay has differed

    async def continuation(self, workers: Workers) -> tuple[Request, Splice]:
        """The first request to try after a cut, and its sink. Raises `ApiError` if none."""
        if self._dialect.why_unsplit(self.request):
            raise ApiError(502, "a continuation has two legs, and this request cannot be split")
        request = self.request
        if request.chat and may_have_more_values(request.fields["messages"], _MAX_CHAT_VALUES):
            raise ApiError(
                502, f"its messages have more than {_MAX_CHAT_VALUES} commas and brackets"
            )
        if why := self.said.unsound:
            raise ApiError(502, why)
        # The prefill may have been skipped, or its reply may have been late or without usage.
        if prompt_counts(self.context)[0] is None:
            self.context = await workers.prefill(self.request)
        self._workers = workers
        planner = Planner(self.request, self.said, self.context, self._dialect, workers)
        self._planner, self._ways = planner, planner.approximate_ways()
        if not self._sampled:
            self._ways[:0] = [*planner.exact_ways(), planner.replay]
        return await self._next("it is sampled, and what it has said cannot be put in a prompt")

    async def fall_back(self, error: ApiError) -> tuple[Request, Splice]:
        """As `continuation`, after `error` has ruled out the latest plan."""
        splice = self._splice
        self._sampled |= splice.plan.replay
        if splice.early_content is not None:
            self._ways.insert(0, partial(self._planner.past_reasoning, *splice.early_content))
        return await self._next(error.message)

    def limited(self, context: Fields) -> Request:
        """The continuation with only the tokens that are left, given a context worker's reply.

        Raises `ApiError` if that shows another prompt than the plan needs.
        """
        request, splice, plan = self.request, self._splice, self._splice.plan
        spent = _prompt_tokens(context) - _prompt_tokens(self.context)
        if plan.replay:
            return self._made_of(plan)
        check_prompt_ids(plan, context)
        if plan.total_tokens is not None:
            spent = plan.total_tokens
        elif spent != plan.tokens if plan.tokens is not None else spent <= 0:
            raise diverged("read the answer so far as other tokens than were generated")
        splice.skip_logprobs_after(spent)

        fields, limit = dict(plan.fields), request.max_tokens
        if limit is None and not request.chat:
            limit = _count(fields, "max_completion_tokens")
            if limit is None and "max_tokens" not in fields and spent <= (self._default or -1):
                limit = self._default
        left = None if limit is None else limit - spent
        finished = self.said.finish_reason is not None
        if finished or (left is not None and left <= 0):
            if finished and plan.approximate:  # its last token may have had no text
                spent = max(spent, self.said.events)
            splice.total_tokens, left = spent if limit is None else min(spent, limit), 1
        if left is not None:
            # Only those that the client set: TensorRT-LLM refuses the two together.
            given = [name for name in _LIMITS if is_set(fields, name)]
            fields.update(dict.fromkeys(given or _LIMITS[:1], left))
        if minimum := _count(fields, "min_tokens"):
            minimum = max(minimum - spent, 0)
            fields["min_tokens"] = minimum if left is None else min(minimum, left)
        return replace(self._made_of(plan), fields=fields, max_tokens=left)

    async def limited_without_context_leg(self, request: Request) -> Request:
        """`limited`, for the latest continuation, if a sequential dialect has to send it whole."""
        plan = self._splice.plan
        if plan.replay or not isinstance(self._dialect, SequentialDialect):
            return request
        return self.limited(await self._workers.prefill(self._made_of(plan)))

    async def _next(self, why_not: str) -> tuple[Request, Splice]:
        while self._ways:
            if (plan := await self._ways.pop(0)()) is None:
                continue
            shows_ids = bool(value(self.request.fields, "return_token_ids"))
            splice = Splice(self._sink, self.said, plan, self._identity, self._usage(), shows_ids)
            self._splice, request = splice, self._made_of(plan)
            if plan.replay or isinstance(self._dialect, SequentialDialect):
                return request, splice  # `limited` follows between its legs
            try:
                return self.limited(await self._workers.prefill(request)), splice
            except ApiError as error:
                if error.code != DIVERGED:
                    raise
                why_not = error.message
        raise ApiError(502, why_not)

    def _usage(self) -> Fields:
        usage: Fields = {"prompt_tokens": _prompt_tokens(self.context)}
        details = (usage_of(self.context) or {}).get("prompt_tokens_details")
        if isinstance(details, dict):
            usage["prompt_tokens_details"] = {k: v for k, v in details.items() if v is not None}
        return usage

    def _made_of(self, plan: Plan) -> Request:
        request = self.request
        size = request.size + len(plan.text) + len(plan.reasoning)
        echo = request.echo and "echo" in plan.fields
        return replace(request, fields=plan.fields, size=size, echo=echo)


def _count(fields: Fields, name: str) -> int | None:
    """Read as laxly as it was checked: "5.0" is 5."""
    count: int | None = convert(value(fields, name), int | None, strict=False)
    return count


def _prompt_tokens(context: Fields) -> int:
    tokens, _ = prompt_counts(context)
    if tokens is None:
        raise ApiError(502, "the context worker does not count the prompt's tokens")
    return tokens
