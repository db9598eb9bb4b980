"""Where a plan is less sure than its figures look."""

from collections.abc import Iterator

from disagg_server.planner.profile.model import Phase
from disagg_server.planner.simulator.closed_loop import speed_warning
from disagg_server.planner.simulator.curves import MAX_EXTRAPOLATION
from disagg_server.planner.sizing.search import Plan, RolePlan, too_long

_MIN_HEADROOM = 1.1  # warn of a plan that carries less than this multiple of the load


def caveats(plan: Plan) -> list[str]:
    notes = [note for phase, role in plan.roles.items() for note in _doubts(plan, phase, role)]
    if plan.meets and plan.speed == 1 and plan.roles[plan.tighter].top_speed < _MIN_HEADROOM:
        notes.append("The headroom is thin. --headroom 20 plans for 20% more load.")
    if plan.replayer.load.recorded > (kept := len(plan.replayer.load.trace.requests)):
        notes.append(
            f"The plan is for the busiest {kept:,} requests in a row, of the trace's "
            f"{plan.replayer.load.recorded:,}. --max_requests takes more."
        )
    if not plan.replayer.load.settles:
        notes.append(
            "The load is too large for the replay to fill the batches. The decode count holds "
            "for its mean, but the expected inter-token time may be too low."
        )
    if warning := _overstated_load(plan):
        notes.append(warning)
    return list(dict.fromkeys(notes))


def _overstated_load(plan: Plan) -> str | None:
    """Of the load that was asked for, or else of the headroom that was found."""
    load = plan.replayer.load
    if not load.loop or load.conversations or not plan.roles:
        return None
    if warning := speed_warning(load.trace, plan.speed, 1 / load.speed):
        return f"This plan may be too small. {warning}"
    warning = speed_warning(load.trace, plan.roles[plan.tighter].top_speed, 1 / load.speed)
    return warning and f"The headroom is overstated. {warning}"


def _doubts(plan: Plan, phase: Phase, role: RolePlan) -> Iterator[str]:
    curves, load = role.curves, plan.replayer.load
    name, requests = curves.name, load.trace.requests
    if curves.worker.simulated:
        yield "The workers were simulated, so this says nothing of real hardware."
    if not curves.profile.complete:
        yield f"{name} is from a run that was cut short."
    if refused := too_long(curves, phase, plan.replayer):
        yield f"{refused:,} requests are too long for {name}, but are counted as served."
    ends = not load.steady and not load.conversations
    if ends and role.option.trials.demand > role.count and plan.meets:
        yield f"{phase.capitalize()} keeps up only because the trace ends. Try a longer one."
    if phase == "prefill":
        what, measured = "prompts", curves.measured_prompt
        lengths = [each.prompt_tokens for each in requests]
    else:
        what, measured = "contexts", curves.measured_context
        lengths = [each.prompt_tokens + each.output_tokens // 2 for each in requests]
    if beyond := sum(length > MAX_EXTRAPOLATION * measured for length in lengths):
        yield (
            f"Extrapolated: {name} has {what} up to {measured:,} tokens, and "
            f"{max(beyond / len(lengths), 0.01):.0%} of the load's are longer, "
            f"up to {max(lengths):,}."
        )
    if phase == "decode" and plan.latency:
        size = plan.latency.peak_batch_size
        tokens = min(size * load.mean_context, curves.worker.kv_tokens or float("inf"))
        if (
            size > MAX_EXTRAPOLATION * curves.measured_batch
            or tokens > MAX_EXTRAPOLATION * curves.measured_tokens
        ):
            yield (
                f"Extrapolated: batches reach {size:,} sequences and about {tokens:,.0f} tokens, "
                f"and {name} goes up to {curves.measured_batch:,} and {curves.measured_tokens:,}."
            )
    needs_capacity = phase == "decode" or load.has_prefixes
    if needs_capacity and not curves.worker.kv_tokens:
        yield (
            f"{name} has no KV capacity, so any batch is taken to fit, and the prefix cache to "
            f"hold {curves.cache_tokens:,} tokens. Set worker.kv_tokens in it."
        )
