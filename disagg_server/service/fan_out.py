"""Several samples, or several prompts, as one request each: a hand-off serves only one."""

from msgspec.structs import replace

from disagg_server.core.bounded import split_items
from disagg_server.core.errors import ApiError
from disagg_server.core.fields import NULL, Fields, without
from disagg_server.core.request import TOO_MANY_HANDOFFS, Request

# Each part sends its own copy of the body. A `limit` above 1,024 allows a MiB more for each.
_MAX_TOTAL_MIB = 1024
_UNSEEDED = -1  # to vLLM
# SGLang takes each of these as a list too, with an item for each prompt.
_PER_PROMPT_FIELDS = ("cache_salt", "extra_key", "lora_path", "ngram_corpus_id")


def samples_per_prompt(request: Request) -> int:
    """The beams of a search share their prompt's hand-off."""
    return 1 if request.beam_search else request.n


def fan_out(request: Request, limit: int) -> list[Request]:
    """The parts of a request, in the order of OpenAI's choice indexes."""
    samples = samples_per_prompt(request)
    count = samples * len(request.prompts or [None])
    param = "n" if samples > 1 else "prompt"
    if count > limit:
        raise ApiError(
            400,
            f"This request needs {count} hand-offs, one for each sample of each prompt, "
            f"and the limit is {limit}.",
            param=param,
            code=TOO_MANY_HANDOFFS,
        )
    # SGLang refuses a second request under one `rid`.
    shared = without(request.fields, "rid") if count > 1 else dict(request.fields)
    if samples > 1:
        shared = without(shared, "n", "best_of", "seed")
        request = replace(request, n=1, best_of=1)
    parts = [
        _part(request, shared, own, sample if samples > 1 else None)
        for own in _per_prompt(request, limit)
        for sample in range(samples)
    ]
    total, allowed = sum(part.size for part in parts) >> 20, max(limit, _MAX_TOTAL_MIB)
    if count > 1 and total > allowed:
        raise ApiError(
            400,
            f"This request needs {count} hand-offs, each with a copy of its body. "
            f"That makes {total} MiB, and the limit is {allowed} MiB.",
            param=param,
            code=TOO_MANY_HANDOFFS,
        )
    return parts


def _per_prompt(request: Request, limit: int) -> list[Fields]:
    """For each prompt, the fields in which it differs from the others."""
    if not request.prompts:
        return [{}]
    own: list[Fields] = [{"prompt": prompt} for prompt in request.prompts]
    for name in _PER_PROMPT_FIELDS:
        raw = request.fields.get(name, NULL)
        items = split_items(raw, limit) if memoryview(raw)[0] == ord("[") else None
        if items is not None and len(items) == len(own):
            for fields, item in zip(own, items, strict=True):
                fields[name] = item
    return own


def _part(request: Request, shared: Fields, own: Fields, sample: int | None) -> Request:
    fields, seed = shared | own, request.seed
    size = request.size + sum(len(raw) - len(shared[name]) for name, raw in own.items())
    if sample is not None and seed is not None and seed != _UNSEEDED:
        # As vLLM seeds its own samples, so that they differ from each other and repeat.
        seed += sample
        fields["seed"] = seed = seed - 2**64 if seed - sample < 2**63 <= seed else seed
    return replace(request, fields=fields, size=size, seed=seed, prompts=None)
