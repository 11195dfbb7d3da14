"""Which features are steps of one series, and where each lies along it, from their names.

A name holds its coordinate, as in `ndvi:2024-06-01`, however the features were chosen, ordered or
gathered from files.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d(?::\d\d(?::\d\d(?:\.\d+)?)?)?(?!\d))?")
_YEAR, _MONTH, _DAY = r"(?<!\d)(?P<Y>(?:19|20)\d\d)", "(?P<m>0[1-9]|1[0-2])", r"(?P<d>[0-3]\d)"
_TIME = r"(?:T(?P<H>\d\d)(?P<M>\d\d)(?P<S>\d\d)?)?"
# As files are named: 20240601T103031, 2024_06_01, a day of the year as in A2024153, and 2024-06.
_OTHER_DATES = [
    re.compile(rf"{form}(?!\d)")
    for form in (
        f"{_YEAR}([._]?){_MONTH}\\2{_DAY}{_TIME}",
        rf"{_YEAR}(?P<j>[0-3]\d\d)",
        f"{_YEAR}[-_]{_MONTH}",
    )
]
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?")
_NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)( \w+ since .*)?")


class _Step(NamedTuple):
    series: str
    kind: str  # "date", "text", or for a number its units
    value: str | float


def _iso_date(found: re.Match[str]) -> str:
    parts = {key: text for key, text in found.groupdict().items() if text}
    date = datetime.strptime(" ".join(parts.values()), " ".join(f"%{key}" for key in parts))
    return f"{date.isoformat() if 'H' in parts else date.date()}_"


def _with_iso_dates(names: Sequence[str], by_band: bool) -> Sequence[str]:
    if any(map(_DATE.search, names)):
        return names
    steps = (name.split(":")[0 if by_band else -1] for name in names)
    numbers = list(filter(_NUMBER.fullmatch, steps))
    for form in _OTHER_DATES:
        # Some numbers, such as frequencies, look like dates by chance.
        is_dated = all(map(form.fullmatch, numbers))
        if sum(map(bool, map(form.search, names))) > 1 and is_dated:
            with suppress(ValueError):
                return [form.sub(_iso_date, name, count=1) for name in names]
    return names


def _by_band(steps: list[_Step], names: Sequence[str]) -> list[_Step]:
    """Files such as `S2A_2024-06-01_B04` share a date. The words that tell them apart are bands."""
    words = [set(re.findall(r"[^\W_]+", _DATE.sub(" ", name))) for name in names]
    alike: dict[_Step, list[set[str]]] = {}
    for step, own in zip(steps, words, strict=True):
        if step.kind == "date":
            alike.setdefault(step, []).append(own)
    bands = {word for each in alike.values() for word in set.union(*each) - set.intersection(*each)}
    return [
        step._replace(series=" ".join([step.series, *sorted(own & bands)]))
        if step.kind == "date"
        else step
        for step, own in zip(steps, words, strict=True)
    ]


def _parse(name: str) -> _Step:
    if date := _DATE.search(name):
        # What is joined to the date, such as the rest of a file's name, may differ between steps.
        before, after = (
            name[: date.start()].rpartition(":")[0],
            name[date.end() :].partition(":")[2],
        )
        return _Step(f"{before}:{after}".strip(":"), "date", date[0])
    if clock := _CLOCK.fullmatch(name):
        return _Step(
            "", "clock", sum(int(x) * 60 ** (2 - n) for n, x in enumerate(clock.groups("0")))
        )
    series, colon, step = name.partition(":")
    if not colon or _NUMBER.fullmatch(name):
        series, step = "", name
    if number := _NUMBER.fullmatch(step):
        return _Step(series, number[2] or "", float(number[1]))
    return _Step(series, "text", step)


def _since_first(dates: list[str], calendar: str | None) -> np.ndarray:
    if calendar not in (None, "standard", "gregorian", "proleptic_gregorian"):
        import cftime

        parts: Any = (map(int, re.findall(r"\d+", date)[:6]) for date in dates)
        times = [partial(cftime.datetime, calendar=calendar)(*each) for each in parts]
        return np.array([(time - times[0]).total_seconds() for time in times])
    stamps = np.array(dates, "datetime64")
    return np.asarray((stamps - stamps[0]).astype(float))


def _positions(steps: list[_Step], calendar: str | None) -> np.ndarray:
    """Steps that have no coordinate are evenly spaced, in their order."""
    values, kind = [step.value for step in steps], steps[0].kind
    with suppress(ValueError):  # only like a date
        if kind == "date":
            return _since_first(list(map(str, values)), calendar)
    if kind not in ("date", "text") and len(set(values)) == len(values):
        return np.array(values, float)
    return np.arange(len(steps), dtype=float)


def series_of(
    names: Sequence[str], calendar: str | None = None, by_band: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's series, by number, and its position there.

    `by_band` says that names are such as `june:red`, where the series comes last.
    """
    names = _with_iso_dates(names, by_band)
    if by_band and not any(map(_DATE.search, names)):
        names = [":".join(name.partition(":")[::-1]).strip(":") for name in names]
    steps = _by_band(list(map(_parse, names)), names)
    members: dict[object, list[int]] = {}
    for feature, step in enumerate(steps):
        members.setdefault((step.series, step.kind), []).append(feature)
    # Beside true series, plain names are variables that have no steps, such as an elevation.
    if len(members) > 1 and any(
        len(each) > 1 for key, each in members.items() if key != ("", "text")
    ):
        members |= {feature: [feature] for feature in members.pop(("", "text"), [])}
    elif len(members) > 1:
        return np.zeros(len(names), int), np.arange(len(names), dtype=float)
    series, positions = np.empty(len(names), int), np.empty(len(names))
    for number, features in enumerate(members.values()):
        series[features] = number
        positions[features] = _positions([steps[each] for each in features], calendar)
    return series, positions
