"""The unit of a trace's timestamps. A file does not state it, so its format's is checked."""

from collections.abc import Sequence
from decimal import Decimal

from disagg_server.planner.trace.formats import MOONCAKE, Format
from disagg_server.planner.trace.model import TraceError
from disagg_server.planner.trace.values import Cell, read_times

_SECONDS_IN = {
    "ns": Decimal("1e-9"),
    "us": Decimal("1e-6"),
    "ms": Decimal("1e-3"),
    "s": Decimal(1),
    "days": Decimal(86400),
}
_UNIX_SECONDS = (10**9, 4 * 10**9)  # the years 2001 to 2096
_HIGH_RATE = 100  # requests a second. Seconds that are read as ms give 1,000 times the true rate


def read_arrivals(
    cells: Sequence[Cell], format: Format, given_unit: str | None
) -> tuple[list[float], str, list[str]]:
    """Seconds after the earliest, the unit that was used in words, and any warnings."""
    if not cells:
        return [], "not given", []
    times, dated = read_times(cells)
    warnings = []
    if dated:
        unit, said = "s", "dates"
    elif given_unit:
        unit, said = given_unit, f"in {given_unit} (--time_unit)"
    elif format.time_unit:
        unit, said = format.time_unit, f"in {format.time_unit}"
        warnings = _check_unit(times, format, unit)
    else:
        raise TraceError(
            f"line {cells[0].line}: timestamp {times[0]} has no unit. Give one with "
            "--time_unit; a spreadsheet's serial dates are in days."
        )
    earliest = min(times)
    return [float((each - earliest) * _SECONDS_IN[unit]) for each in times], said, warnings


def _check_unit(times: Sequence[Decimal], format: Format, unit: str) -> list[str]:
    """Other tools write a format's column names with a unit of their own."""
    first, span = min(times), max(times) - min(times)
    if not span:
        return []
    rule = f"the {format.name} format has timestamps in {unit}, but these"
    for other, seconds in _SECONDS_IN.items():
        if other not in (unit, "days") and _UNIX_SECONDS[0] <= first * seconds < _UNIX_SECONDS[1]:
            raise TraceError(
                f"{rule} look like Unix time in {other}. "
                f"Give --time_unit {other} or --time_unit {unit}."
            )
    if format != MOONCAKE:
        return []
    rate = (len(times) - 1) / (span * _SECONDS_IN[unit])
    signs = []
    if any(each != int(each) for each in times):
        signs.append("have fractions")
    if rate > _HIGH_RATE:
        signs.append(f"would mean {rate:,.0f} requests a second")
    doubt = (
        f"{rule} {' and '.join(signs)}, so they may be seconds. "
        f"Give --time_unit s or --time_unit {unit}."
    )
    return [f"Warning: {doubt}"] if signs else []
