"""Makes a scripted fleet answer with a `reasoner.Engine`, in each engine's own events."""

import itertools
import json
from dataclasses import dataclass

from tests.support.scripted import vllm
from tests.support.scripted.reasoner import detokenize, tokenize
from tests.support.scripted.server import either


@dataclass
class Stream:
    """One generation leg."""

    prompt: list
    generated: list
    events: int  # had it not been cut


class ReasonerFleet:
    def __init__(self, fleet):
        self.engine = None
        self.cuts = []  # for each of the next streams, the number of events after which it ends
        self.streams = []
        self._kv = fleet.kv
        self._ids = itertools.count(1)
        for worker in fleet.context:
            worker.serve = self._prefill
        for worker in fleet.generation:
            worker.serve = self._decode

    async def _prefill(self, call):
        body, params = call.body, call.body.get("disaggregated_params", {})
        if params and {"max_tokens", "max_completion_tokens"} <= body.keys():
            return await call.reply({"error": "Extra inputs are not permitted"}, 400)
        prompt, handoff = self.engine.prompt_ids(body), _handoff(body) or f"kv-{next(self._ids)}"
        one_token = body | {"max_completion_tokens": 1, "stop": None}
        steps = self.engine.generate(one_token, prompt, 0)
        steps[0].finish = "length"
        self._kv.held[handoff] = prompt
        self._kv.sent(handoff).set()
        if body.get("stream"):
            return await call.stream(self._chunks(body, prompt, steps))
        reply = self._whole(body, prompt, steps)
        if params:
            reply["prompt_token_ids"] = prompt
            reply["choices"][0]["disaggregated_params"] = params | {"ctx_request_id": handoff}
        elif "kv_transfer_params" in body:
            where = dict.fromkeys(("remote_engine_id", "remote_host", "remote_port"), 1)
            blocks = {"remote_block_ids": [[1]], "remote_request_id": handoff}
            reply["kv_transfer_params"] = {"do_remote_prefill": True, **where, **blocks}
        return await call.reply(reply)

    async def _decode(self, call):
        body = call.body
        if call.path == "/tokenize":
            return await call.reply({"tokens": tokenize(body["prompt"])})
        if call.path == "/detokenize":
            return await call.reply({"prompt": detokenize(body["tokens"])})
        prompt = self.engine.prompt_ids(body)
        if handoff := _handoff(body):  # the proxy's canary has none
            if not await either(self._kv.sent(handoff), call.left):
                return None
            if self._kv.held.pop(handoff, None) != prompt:
                self._kv.misuses.append(body)
        if (body.get("max_tokens") or 0) > vllm.MAX_MODEL_LEN:  # which releases the KV
            return await call.reply(vllm.error("max_tokens is too large"), 400)
        steps = self.engine.generate(body, prompt, len(self.streams))
        if not body.get("stream"):
            return await call.reply(self._whole(body, prompt, steps))

        chunks = self._chunks(body, prompt, steps)
        cut = self.cuts.pop(0) if self.cuts else None
        self.streams.append(Stream(prompt, _ids(steps), len(chunks)))
        await call.start_stream()
        for chunk in chunks[:cut]:
            await call.send(b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode())
        if cut is None:
            await call.event("[DONE]")
        return await call.end_stream()

    def _whole(self, body, prompt, steps):
        choice = self._choice(body, steps)
        if "delta" in choice:
            choice["message"] = {"role": "assistant", "content": None} | choice.pop("delta")
        reply = {"id": "whole", "choices": [choice], "usage": self._usage(body, prompt, steps)}
        if body.get("return_token_ids"):
            (reply if "messages" in body else choice)["prompt_token_ids"] = prompt
        return reply

    def _chunks(self, body, prompt, steps):
        name, chat = self.engine.name, "messages" in body
        choices = [{"index": 0, "delta": {"role": "assistant", "content": ""}}] * chat
        for step in steps:
            choice = self._choice(body, [step])
            finish = choice.pop("finish_reason") if name == "sglang" and chat else None
            if not chat or any(item for key, item in choice.items() if key != "index"):
                choices.append(choice)
            if finish:
                choices.append({"index": 0, "delta": {}, "finish_reason": finish})
        if body.get("echo"):
            choices[0]["text"] = body["prompt"] + choices[0]["text"]
        envelope = {"id": f"answer-{next(self._ids)}", "created": 1}
        chunks = [envelope | {"choices": [choice]} for choice in choices]
        if body.get("return_token_ids"):
            (chunks[0] if chat else choices[0])["prompt_token_ids"] = prompt
        if body.get("stream_options"):
            chunks.append(envelope | {"choices": [], "usage": self._usage(body, prompt, steps)})
        return chunks

    def _choice(self, body, steps):
        ids, text = _ids(steps), "".join(step.content for step in steps)
        choice = {"index": 0, "finish_reason": steps[-1].finish}
        if "messages" in body:
            key = "reasoning" if self.engine.name == "vllm" else "reasoning_content"
            delta = {key: "".join(step.reasoning for step in steps), "content": text}
            delta["tool_calls"] = [
                {"index": 0, "function": {"arguments": step.arguments}}
                for step in steps
                if step.arguments is not None
            ]
            choice["delta"] = {name: item for name, item in delta.items() if item}
        else:
            choice["text"] = text
        if steps[-1].stop and self.engine.name == "vllm":
            choice["stop_reason"] = steps[-1].stop
        if body.get("logprobs"):
            tokens = [detokenize([id]) for id in ids]
            values = [logprob for step in steps for logprob in step.logprobs]
            if "messages" in body:
                pairs = zip(tokens, values, strict=True)
                choice["logprobs"] = {"content": [{"token": t, "logprob": v} for t, v in pairs]}
            else:
                choice["logprobs"] = {"tokens": tokens, "token_logprobs": values}
        if body.get("return_token_ids"):
            choice["token_ids"] = ids
        return choice

    def _usage(self, body, prompt, steps):
        ids = _ids(steps)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        usage["total_tokens"] = len(prompt) + len(ids)
        usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) // 2}
        if self.engine.counts_reasoning:
            count = self.engine.reasoning_tokens(prompt, ids) if "messages" in body else 0
            usage["completion_tokens_details"] = {"reasoning_tokens": count}
        return usage


def _ids(steps):
    return [id for step in steps for id in step.ids]


def _handoff(body):
    return (
        body.get("bootstrap_room")
        or body.get("disaggregated_params", {}).get("disagg_request_id")
        or (body.get("kv_transfer_params") or {}).get("remote_request_id")
    )
