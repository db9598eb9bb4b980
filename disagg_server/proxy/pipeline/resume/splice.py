"""A continuation's stream, checked and edited to read as the rest of the client's."""

from array import array

from disagg_server.common.core import sse
from disagg_server.common.core.fields import BAD_JSON, Fields, encode, is_set, value, without
from disagg_server.common.core.reply import split_reply, usage_of
from disagg_server.proxy.pipeline.downstream import Sink, Source
from disagg_server.proxy.pipeline.resume.plan import Plan, diverged
from disagg_server.proxy.pipeline.resume.transcript import REASONING_KEYS, Transcript

_SAID_ONCE = ("prompt_token_ids", "prompt_logprobs", "prompt_text")
# The marker that ends reasoning, and the token that ends the answer.
_MAX_SILENT_TOKENS = 2


class _Seam:
    """Where the client's content or reasoning ends, against where the new prompt's does."""

    def __init__(self, delivered: str, prompted: str, *, approximate: bool = False) -> None:
        self.repeat = delivered[len(prompted) :]  # the worker must say this again
        self.owed = prompted[len(delivered) :]  # the first worker held this back
        self._approximate = approximate

    def join(self, text: str) -> str:
        """What is new to the client, up to the end of the worker's next piece of text."""
        text, self.owed = self.owed + text, ""
        shared = min(len(self.repeat), len(text))
        shared = next((at for at in range(shared) if self.repeat[at] != text[at]), shared)
        text, self.repeat = text[shared:], self.repeat[shared:]
        if text and self.repeat:
            if not (self._approximate and self.repeat.isspace()):
                raise diverged("did not go on from the last word")
            self.repeat = ""
            return text.lstrip(" ")
        return text


class Splice:
    """A `Sink` that raises `diverged` when a stream breaks its plan.

    Continuations are rare, so it can afford to parse every chunk.
    """

    def __init__(
        self,
        sink: Sink,
        said: Transcript,
        plan: Plan,
        identity: Fields,
        usage: Fields,
        shows_ids: bool,
    ) -> None:
        """`identity` is the stream's id and time, and `usage` has the original prompt's counts."""
        self.plan = plan
        self.total_tokens: int | None = None  # set if the leg runs only for its usage
        # The ids and the content with which the worker began, where reasoning was expected.
        self.early_content: tuple[list[int], str] | None = None
        self._sink = sink
        self._said = said
        self._identity = identity
        self._usage = usage
        self._shows_ids = shows_ids
        self._content = _Seam(said.text, plan.text, approximate=plan.approximate)
        self._reasoning = _Seam(said.reasoning, plan.reasoning)
        self._in_reasoning = plan.in_reasoning
        self._skip_logprobs = said.logprobs
        self._ids: list[int] = []  # all that this leg has generated
        self._shown_ids: list[int] = []  # those that the client has already, as ids or logprobs
        if plan.ids is not None and said.ids is not None and (shows_ids or said.logprobs):
            self._shown_ids = said.ids[len(plan.ids) :].tolist()
        self._recorded: int | None = None  # how many ids are in `said`; None before any output
        self._silent_events = 0
        self._stop_rests = plan.stop_rests

    def skip_logprobs_after(self, tokens: int) -> None:
        """The prompt holds so many of the answer's tokens. Later ones will come again."""
        repeats = not self.plan.approximate or self._content.repeat
        self._skip_logprobs = max(self._said.logprobs - tokens, 0) if repeats else 0

    def reply(self, reply: Fields) -> None:
        raise AssertionError("only streams are resumed")

    def write(self, events: bytes) -> None:
        for _, data in sse.event_data(events):
            if data and (edited := self._edit(data)):
                self._sink.write(edited)

    def end(self, events: bytes, usage_chunk: Fields | None) -> None:
        self.write(events)
        self._sink.end(b"", usage_chunk and self._place(usage_chunk))

    def follow(self, source: Source) -> None:
        self._sink.follow(source)

    def unfollow(self, source: Source) -> None:
        self._sink.unfollow(source)

    def _edit(self, data: bytes) -> bytes:
        try:
            chunk = split_reply(data)
            check_prompt_ids(self.plan, chunk)
            chunk["choices"] = list(filter(self._continue, chunk.get("choices", ())))
            return sse.event(encode(self._place(chunk))) if chunk["choices"] else b""
        except (*BAD_JSON, TypeError, OverflowError):  # the last two, for a field of the wrong type
            raise diverged("sent an event that is not a completion chunk") from None

    def _place(self, chunk: Fields) -> Fields:
        chunk = without(chunk, *_SAID_ONCE) | self._identity
        if usage := usage_of(chunk):
            prompt_tokens, generated = self._usage["prompt_tokens"], self.total_tokens
            if generated is None:
                total = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
                generated = max(total - prompt_tokens, 0)
            if usage.get("prompt_tokens_details") is not None:
                del usage["prompt_tokens_details"]
            usage.update(self._usage, completion_tokens=generated)
            usage["total_tokens"] = prompt_tokens + generated
            if self._said.reasoning and not self.plan.replay:  # the worker counts only its own
                for counts in (usage, usage.get("completion_tokens_details")):
                    if isinstance(counts, dict) and "reasoning_tokens" in counts:
                        counts["reasoning_tokens"] = self._said.reasoning_tokens
            chunk["usage"] = usage
        return chunk

    def _continue(self, choice: Fields) -> bool:
        """Edit a choice, and say whether anything is left of it."""
        for name in _SAID_ONCE:
            choice.pop(name, None)
        delta, ends = value(choice, "delta"), is_set(choice, "finish_reason")
        holder, name = (delta, "content") if isinstance(delta, dict) else (choice, "text")
        opens = holder is delta and delta.pop("role", None)
        if holder is delta:
            choice["delta"] = delta
        if self.total_tokens is not None:
            if self._said.finish_reason or not ends:
                return False
            if holder is delta:
                delta.clear()
            choice.update(logprobs=None, finish_reason="length")
            choice.pop("token_ids", None)
            self._join(holder, name, "", "")
            return self._record(choice)

        new_tokens = self._drop_shown_tokens(choice)
        text = value(holder, name) or ""
        thought = next(filter(None, map(holder.get, REASONING_KEYS)), "")
        calls = holder is delta and any(without(delta, name, *REASONING_KEYS).values())
        self._check_phase(choice, text, thought, calls=calls)
        self._check_stops(text)
        output = bool(text or thought or calls or ends) and self._join(holder, name, text, thought)
        repeating = bool(self._content.repeat or self._reasoning.repeat)
        if repeating and (output or calls or (ends and not self.plan.approximate)):
            raise diverged("did not go on from the last word")
        if self._said.finish_reason:
            same_end = not ends or value(choice, "finish_reason") == self._said.finish_reason
            if output or not same_end or (calls and not self._said.called_tool):
                raise diverged("did not end where the answer had ended")
            return False
        if output or calls or ends or new_tokens:
            return self._record(choice)
        self._silent_events += not (text or thought or repeating or opens)
        return False

    def _join(self, holder: Fields, name: str, text: str, thought: str) -> bool:
        """Leave in `holder` what is new to the client, and say whether there is any."""
        new_thought, new_text = self._reasoning.join(thought), self._content.join(text)
        if new_thought != thought:
            holder.update(dict.fromkeys(self._said.reasoning_keys, new_thought))
        if new_text or name == "text" or text:
            holder[name] = new_text
        return bool(new_thought or new_text)

    def _check_phase(self, choice: Fields, text: str, thought: str, *, calls: bool) -> None:
        """A worker that parses reasoning must have understood where in the answer it is."""
        if self._in_reasoning is None:
            return
        if text or thought:
            if self._in_reasoning != bool(thought):
                if self._in_reasoning:
                    self.early_content = self._ids, text
                raise diverged("mistook reasoning for the answer, or the answer for reasoning")
        elif not calls:
            ends = is_set(choice, "finish_reason") and not is_set(choice, "stop_reason")
            if ends and self._said.reasoning and len(self._ids) > _MAX_SILENT_TOKENS:
                raise diverged("hid the rest of the answer")
            return
        self._in_reasoning = None

    def _check_stops(self, text: str) -> None:
        rests = self._stop_rests
        if rests and text.startswith(rests):
            raise diverged("missed a stop string that began before the cut")
        self._stop_rests = tuple(rest[len(text) :] for rest in rests if rest.startswith(text))

    def _drop_shown_tokens(self, choice: Fields) -> bool:
        """Leave only the ids and logprobs that the client lacks, and say whether there are any."""
        ids, at = value(choice, "token_ids") or [], len(self._ids)
        again = self._shown_ids[at : at + len(ids)]
        if ids[: len(again)] != again:
            raise diverged("did not go on from the last token")
        self._ids += ids
        new_ids = ids[len(again) :] if self._shows_ids else None
        if ids:
            choice["token_ids"] = new_ids

        logprobs = value(choice, "logprobs")
        if not isinstance(logprobs, dict):
            return bool(new_ids)
        lists = {name: items for name, items in logprobs.items() if isinstance(items, list)}
        skip = min(self._skip_logprobs, max(map(len, lists.values()), default=0))
        self._skip_logprobs -= skip
        lists = {name: items[skip:] for name, items in lists.items()}
        if offsets := lists.get("text_offset"):  # SGLang gives -1 for each
            lists["text_offset"] = [at + len(self.plan.text) if at >= 0 else at for at in offsets]
        choice["logprobs"] = logprobs | lists
        return bool(new_ids) or any(lists.values())

    def _record(self, choice: Fields) -> bool:
        """Add a choice that goes to the client to the transcript, which a later cut starts from."""
        said = self._said
        if self._recorded is None:  # from here on, the answer's tokens are this leg's
            said.ids = None if self.plan.ids is None else array("I", self.plan.ids)
            said.events = said.events_with_output
        ids, self._recorded = self._ids[self._recorded :], len(self._ids)
        said.events, self._silent_events = said.events + self._silent_events, 0
        said.add(sse.event(encode({"choices": [choice | {"token_ids": ids}]})))
        return True


def check_prompt_ids(plan: Plan, reply: Fields) -> None:
    """Raise `diverged` if a reply or chunk shows that its worker ignored the ids that it got."""
    if plan.prompt_ids is not None:
        for part in (reply, *reply.get("choices", ())):
            if value(part, "prompt_token_ids") not in (None, plan.prompt_ids):
                raise diverged("did not take the token ids of the answer so far")
