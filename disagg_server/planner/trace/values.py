"""Numbers and times in any common spelling.

A column is read under each convention that it could follow, such as a decimal point or a decimal
comma. If two fit all of it and disagree, that is an error.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from disagg_server.planner.trace.model import TraceError

MAX_TOKENS = 100_000_000

_SPACES = " \u00a0\u202f\u2009'\u2019_"
_CLOCK = re.compile(
    r"(?:(?P<date>.*?)(?:,?\s+(?:at\s+)?|T))?"
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[AP])\.?M\.?)?"
    r"\s*(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
_PLAIN_DATES = ("%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")


class Cell(NamedTuple):
    """One value of a trace file, with its line for error messages."""

    line: int
    value: object


Reading = Callable[[object], Decimal]  # raises ValueError, with what the value should be


def read_counts(name: str, cells: Sequence[Cell]) -> list[int]:
    readings = [functools.partial(_count, mark=mark) for mark in ".,"]
    fits = _fitting(name, cells, readings)
    _check_agreement(name, cells, fits, "Write it with no separators and no decimals.")
    return [int(count) for count in fits[0]]


def read_durations(name: str, cells: Sequence[Cell]) -> list[float]:
    fits = _fitting(name, cells, [functools.partial(_duration, mark=mark) for mark in ".,"])
    _check_agreement(name, cells, fits, "Write it with no thousands separator.")
    return [float(each) for each in fits[0]]


def read_times(cells: Sequence[Cell]) -> tuple[list[Decimal], bool]:
    """The times, and whether they are dates, which are given in seconds, or plain numbers."""
    readings: list[Reading]
    if dated := any(re.search(r":|\d[-/]\d|\.\d\d?\.", str(cell.value)) for cell in cells[:3]):
        readings = [_Moments(order) for order in ("%m %d", "%d %m")]
        fix = "Write dates as 2024-01-31."
    else:
        readings = [functools.partial(_number, mark=mark) for mark in ".,"]
        fix = "Write it with no thousands separator."
    fits = _fitting("timestamp", cells, readings)
    # Only the gaps matter, so 01/02/2024 is not ambiguous in a trace of one day.
    gaps = [[each - fit[0] for each in fit] for fit in fits]
    _check_agreement("timestamp", cells, gaps, fix)
    return fits[0], dated


def _fitting(name: str, cells: Sequence[Cell], readings: Iterable[Reading]) -> list[list[Decimal]]:
    """The column under each reading that fits all of it."""
    fits, failures = [], []
    for reading in readings:
        values = []
        for line, value in cells:
            try:
                values.append(reading(value))
            except ValueError as error:
                failures.append((line, f"line {line}: {name} is {_show(value)}, but {error}."))
                break
        else:
            fits.append(values)
    if not fits:
        # The reading that got furthest is the likeliest to be the file's own.
        raise TraceError(max(failures, key=lambda failure: failure[0])[1])
    return fits


def _check_agreement(name: str, cells: Sequence[Cell], fits: list[list[Decimal]], fix: str) -> None:
    for (line, value), first, last in zip(cells, fits[0], fits[-1], strict=True):
        if first != last:
            raise TraceError(f"line {line}: {name} {_show(value)} can be read in two ways. {fix}")


def _show(value: object) -> str:
    text = repr(value)
    return "empty" if value in (None, "") else text if len(text) < 50 else f"{text[:45]}..."


def _count(value: object, mark: str) -> Decimal:
    with contextlib.suppress(ValueError):
        number = _number(value, mark)
        if 0 <= number <= MAX_TOKENS and number == int(number):
            return number
    raise ValueError(f"must be a whole number from 0 to {MAX_TOKENS:,}")


def _duration(value: object, mark: str) -> Decimal:
    if not 0 <= (number := _number(value, mark)) < 10**12:
        raise ValueError("must be a length of time, from 0 up")
    return number


def _number(value: object, mark: str) -> Decimal:
    if not isinstance(value, str):
        mark = "."  # JSON's own
    # Spreadsheets mark a number that is to stay text as '12 or ="12".
    text = str(value).strip().lstrip("='").strip("\"'")
    group = f"[{_SPACES}{',' if mark == '.' else '.'}]"
    whole = rf"\d{{1,20}}|[1-9]\d{{0,2}}(?:{group}\d{{2,3}}){{0,5}}{group}\d{{3}}"
    if not re.fullmatch(rf"[+-]?(?:{whole})(?:[{mark}]\d*)?(?:[eE][+-]?\d\d?)?", text):
        raise ValueError("must be a number")
    return Decimal(re.sub(group, "", text).replace(mark, "."))


class _Moments:
    """Reads a date and a time of day, with day and month in one order."""

    def __init__(self, order: str) -> None:
        self._formats = (*_PLAIN_DATES, "%Y %m %d", f"{order} %Y", f"{order} %y")
        self._day = functools.cache(self._read_day)

    def __call__(self, value: object) -> Decimal:
        clock = _CLOCK.fullmatch(str(value).strip().strip("'"))
        if not clock or not clock["date"]:
            # Among these is 17:04.0, all that Excel keeps of a time with a fraction.
            raise ValueError("must have a date and a time, as in 2024-01-31 18:17:03.979")
        hour = int(clock["hour"])
        if hour > (12 if clock["half"] else 23):
            raise ValueError("there is no such hour")
        if clock["half"]:
            hour = hour % 12 + (12 if clock["half"] in "Pp" else 0)
        zone = int(clock["zone_hour"] or 0) * 60 + int(clock["zone_minute"] or 0)
        minutes = (self._day(clock["date"]) * 24 + hour) * 60 + int(clock["minute"])
        minutes += zone if clock["sign"] == "-" else -zone
        return minutes * 60 + Decimal((clock["second"] or "0").replace(",", "."))

    def _read_day(self, text: str) -> int:
        words = re.sub(
            r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)", "", text.lower()
        )
        words = " ".join(re.findall(r"[^\W_]+", words))
        for form in self._formats:
            with contextlib.suppress(ValueError):
                return datetime.strptime(words, form).toordinal()
        raise ValueError("its date must be a real one, written like the others or as 2024-01-31")
