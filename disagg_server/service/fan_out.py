"""Several samples, or several prompts, as one request each: a hand-off serves only one."""

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.core.errors import ApiError
from disagg_server.core.fields import Fields, encode, value, without
from disagg_server.core.request import Request

_UNSEEDED = -1  # to vLLM
# SGLang takes each of these as a list too, with an item for each prompt.
_PER_PROMPT_FIELDS = ("cache_salt", "extra_key", "lora_path", "ngram_corpus_id")


def samples_per_prompt(request: Request) -> int:
    """The beams of a search share their prompt's hand-off."""
    return 1 if request.beam_search else request.n


def fan_out(request: Request, limit: int) -> list[Request]:
    """The parts of a request, in the order of OpenAI's choice indexes."""
    samples = samples_per_prompt(request)
    prompts: list[Raw] | list[None] = request.prompts or [None]
    count = samples * len(prompts)
    if count > limit:
        raise ApiError(
            400,
            f"This request needs {count} hand-offs, one for each sample of each prompt, "
            f"and the limit is {limit}.",
            param="n" if samples > 1 else "prompt",
            code="too_many_handoffs",
        )
    # SGLang refuses a second request under one `rid`.
    shared = without(request.fields, "rid") if count > 1 else dict(request.fields)
    if samples > 1:
        shared = without(shared, "n", "best_of", "seed")
        request = replace(request, n=1, best_of=1)
    return [
        _part(request, shared | own, prompt, sample if samples > 1 else None)
        for prompt, own in zip(prompts, _per_prompt(request, len(prompts)), strict=True)
        for sample in range(samples)
    ]


def _per_prompt(request: Request, count: int) -> list[Fields]:
    own: list[Fields] = [{} for _ in range(count)]
    for name in _PER_PROMPT_FIELDS if request.prompts else ():
        items = value(request.fields, name)
        if isinstance(items, list) and len(items) == count:
            for fields, item in zip(own, items, strict=True):
                fields[name] = Raw(encode(item))
    return own


def _part(request: Request, shared: Fields, prompt: Raw | None, sample: int | None) -> Request:
    fields, size, seed = shared, request.size, request.seed
    if prompt is not None:
        fields["prompt"] = prompt
        size += len(prompt) - len(request.fields["prompt"])
    if sample is not None and seed is not None and seed != _UNSEEDED:
        # As vLLM seeds its own samples, so that they differ from each other and repeat.
        seed += sample
        fields["seed"] = seed = seed - 2**64 if seed - sample < 2**63 <= seed else seed
    return replace(request, fields=fields, size=size, seed=seed, prompts=None)
