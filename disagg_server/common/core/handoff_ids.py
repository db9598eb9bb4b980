"""TensorRT-LLM's `disagg_request_id`, by which two workers name one hand-off."""

import itertools
import secrets

# The C++ transceiver tags a transfer's messages with only these low bits of its id. They count up,
# so that the transfers that one process has in progress never share a tag.
_TAG_MASK = 0xFFF
_tags = itertools.count(secrets.randbelow(_TAG_MASK))


def new_disagg_request_id(node_id: int | None = None) -> int:
    """A new id above 2^42, which workers reserve, and within the 63 bits that Dynamo carries.

    The other bits are random, so that processes need no coordination.
    """
    prefix, bits = (1, 62) if node_id is None else (1 << 8 | node_id, 54)
    unique = prefix << bits | secrets.randbits(bits)
    return unique & ~_TAG_MASK | next(_tags) & _TAG_MASK
