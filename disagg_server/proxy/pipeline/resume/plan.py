"""One way to go on with a cut stream, and the error that rules a way out."""

from msgspec import Struct

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields

DIVERGED = "resume_diverged"  # the client gets it as `resume_failed`, once no plan is left


class Plan(Struct, frozen=True):
    """A request whose prompt holds the start of the answer, and how its stream must fit on."""

    fields: Fields  # with the client's limits, not yet lowered
    replay: bool = False  # the prompt holds none of the answer
    text: str = ""  # the answer's content, as far as the prompt has it
    reasoning: str = ""  # likewise
    ids: list[int] | None = None  # of the answer in the prompt, where they are known
    prompt_ids: list[int] | None = None  # what the worker must make of the whole prompt
    tokens: int | None = None  # how many tokens the answer must add to the prompt
    in_reasoning: bool | None = None  # whether the first output must be reasoning; None for either
    approximate: bool = False  # it may go on with other white space than the client has
    stop_rests: tuple[str, ...] = ()  # each would complete a stop string that the prompt begins
    total_tokens: int | None = None  # set if the answer is complete, and only its usage is missing


def diverged(how: str) -> ApiError:
    return ApiError(502, f"the next worker {how}", code=DIVERGED)
