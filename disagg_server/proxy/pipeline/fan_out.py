"""Several samples, or several prompts, as one request each: a hand-off serves only one."""

import asyncio
from itertools import product

from msgspec.structs import replace

from disagg_server.common.core.bounded import split_items
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import NULL, Fields, without
from disagg_server.common.core.request import TOO_MANY_HANDOFFS, Request
from disagg_server.proxy.dialects.base import Dialect

# Each part sends its own copy of the body. A `limit` above 1,024 allows a MiB more for each.
_MAX_TOTAL_MIB = 1024
# Parts made in one turn of the event loop. Each copies up to 1,024 fields, which takes 25 µs.
_MADE_IN_A_TURN = 64
# SGLang takes each of these as a list too, with an item for each prompt.
_PER_PROMPT_FIELDS = ("cache_salt", "extra_key", "lora_path", "ngram_corpus_id")


def samples_per_prompt(request: Request) -> int:
    """The beams of a search share their prompt's hand-off."""
    return 1 if request.beam_search else request.n


async def fan_out(request: Request, dialect: Dialect, limit: int) -> list[Request]:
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
    seeds = (
        [_seed(request, dialect, sample) for sample in range(samples)] if samples > 1 else [None]
    )
    parts = []
    for own, seed in product(_per_prompt(request, limit), seeds):
        parts.append(_part(request, shared, own, seed))
        if not len(parts) % _MADE_IN_A_TURN:
            await asyncio.sleep(0)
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


def _seed(request: Request, dialect: Dialect, sample: int) -> int | None:
    """As the engine seeds its own samples, so that they differ from each other and repeat."""
    given = request.seed
    seed = None if given is None else dialect.sample_seed(given, sample)
    if given is None or seed is None or not -(2**63) <= given < 2**63:
        return seed  # a worker must still refuse a seed that is out of range
    return (seed + 2**63) % 2**64 - 2**63


def _part(request: Request, shared: Fields, own: Fields, seed: int | None) -> Request:
    """`seed` is the sample's own, if it has one."""
    fields = shared | own
    size = request.size + sum(len(raw) - len(shared[name]) for name, raw in own.items())
    if seed is not None:
        fields["seed"] = seed
    seed = request.seed if seed is None else seed
    return replace(request, fields=fields, size=size, seed=seed, prompts=None)
