"""A time column to numbers: plain numbers, calendar dates or durations."""

import datetime
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuralode.data.columns import Column
from neuralode.data.dataset import DataError
from neuralode.data.numeric import NumberReader, is_number, missing_cells
from neuralode.settings.reading import Reading

_CLOCK = r"(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
_DATE_AND_CLOCK = re.compile(rf"(.*?)(?:(?:^|[\sT,]+){_CLOCK})?", re.IGNORECASE | re.DOTALL)
_ZONE = re.compile(r"\d:\d\d[\d:.]*\s*(Z|UTC|[-+]\d\d(:?\d\d)?)$")
_WORDS = re.compile(
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b"
    r"|(?<=jan|feb|mar|apr|jun|jul|aug|sep|oct|nov|dec)[a-z]+"
)
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")
_UNMISTAKABLE = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %Y", "%m %Y")
_YEARS = set("YyGcx")  # strptime's directives that show one
_NO_TIME = "gives no time for this row. Fill it in or delete the row"
_SPREADSHEET_EPOCH = pd.Timestamp("1899-12-30")


class Times(NamedTuple):
    values: np.ndarray
    origin: pd.Timestamp | None = None
    unit: str | None = None
    period: float | None = None  # after which such times start over; infinite if it is not known


def read_times(column: Column, numbers: NumberReader, options: Reading, coded_dates: bool) -> Times:
    """The column as float64, with the origin and unit that dates or durations were counted in.

    `coded_dates` allows numbers to stand for dates, as they do in exported tables.
    """
    unit = pd.Timedelta(1, options.time_unit)
    stamps = _stamps(column, numbers, options)
    if coded_dates and isinstance(stamps, np.ndarray):
        stamps = _numbers_or_coded_dates(stamps, column.name)
    if isinstance(stamps, np.ndarray) or stamps.dtype.kind == "m":
        if options.origin is not None:
            raise column.error(0, "is not a calendar date, so origin= does not apply")
        if isinstance(stamps, np.ndarray):
            return Times(stamps, period=np.inf if _is_hhmm(column) else None)
        day = pd.Timedelta(1, "days")
        of_day = isinstance(column.cells.iloc[0], str | datetime.time) and stamps.max() < day
        period = day / unit if of_day else None
        return Times(np.asarray(stamps / unit), None, options.time_unit, period)
    origin = stamps.min() if options.origin is None else _iso([options.origin])[0]
    if pd.isna(origin):
        raise DataError(f"origin={options.origin!r} is not a date like '2024-01-31'")
    return Times(np.asarray((stamps - origin) / unit), origin, options.time_unit, _period(options))


def unrolled(times: Times, column: Column, series: list[np.ndarray], options: Reading) -> Times:
    """Times that start over, as a clock's do at midnight, must not simply be sorted."""
    if times.period is None or options.rollover is False:
        return times
    groups = series or np.zeros(len(times.values))
    back = pd.Series(times.values).groupby(groups).diff() < 0
    if np.isinf(times.period):
        advice = "Write the whole date and time, or pass rollover=False to sort the rows"
        column.refuse(back.to_numpy(), f"goes back, as after midnight or a new year. {advice}")
        return times
    column.refuse(
        back.to_numpy() & (not options.rollover),
        "goes back, so it may be past midnight or the hour. Write the date beside the time, or "
        "pass rollover=True to count on, or rollover=False to sort the rows",
    )
    turns = back.groupby(groups).cumsum().to_numpy()
    return times._replace(values=times.values + times.period * turns)


def _period(options: Reading) -> float | None:
    """Of times in `date_format`: the next larger unit than any that it shows."""
    shown = _directives(options.date_format or "")
    if not shown or shown & _YEARS:
        return None
    if shown & set("djmbB"):
        return np.inf
    cycle = "days" if shown & set("HIX") else "hours" if "M" in shown else "minutes"
    return pd.Timedelta(1, cycle) / pd.Timedelta(1, options.time_unit)


def _directives(date_format: str) -> set[str]:
    return set(re.findall("%-?(.)", date_format))


def _is_hhmm(column: Column) -> bool:
    """Whether the numbers could be times of day such as 2200 and 0200."""
    if column.cells.dtype.kind != "O":
        return False
    clocks = all(re.fullmatch(r"([01]\d|2[0-3])[0-5]\d", text) for text in column.text)
    return clocks and any(text.startswith("0") for text in column.text)


def _stamps(column: Column, numbers: NumberReader, options: Reading) -> np.ndarray | pd.Index:
    kind = column.cells.dtype.kind
    column.refuse(missing_cells(column, options), _NO_TIME)
    if kind in "mM":
        return pd.Index(column.cells) if kind == "m" else _iso(column.cells)
    if options.date_format is not None:
        return _formatted(column, options.date_format)
    # By majority, so that one bad cell is blamed and not the good ones around it.
    if kind != "O" or np.mean([is_number(text) for text in column.text[:100]]) >= 0.5:
        values = numbers.read(column)
        column.refuse(np.isnan(values), _NO_TIME)
        return values
    if isinstance(column.cells.iloc[0], datetime.timedelta):
        return pd.to_timedelta(column.cells.to_numpy())
    return _written_dates(column, options.dayfirst)


def _iso(cells: object) -> pd.DatetimeIndex:
    stamps = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
    return pd.DatetimeIndex(stamps).tz_localize(None)


def _formatted(column: Column, date_format: str) -> pd.DatetimeIndex:
    texts, form, shown = list(column.text), date_format, _directives(date_format)
    if "d" in shown and not shown & _YEARS:  # strptime takes no day without a year
        texts, form = [f"1900 {text}" for text in texts], f"%Y {date_format}"
    try:
        stamps = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise DataError(f"date_format={date_format!r} is not valid: {error}") from None
    column.refuse(stamps.isna(), f"does not fit date_format={date_format!r}")
    return stamps.tz_localize(None)


def _numbers_or_coded_dates(values: np.ndarray, name: str) -> np.ndarray | pd.DatetimeIndex:
    """20240131 is a date. So are 202401 and a spreadsheet's day number, if the name agrees."""
    monthly = re.search("month|date|period|yyyymm", name, re.IGNORECASE) and values.max() < 1e6
    digits = values * 100 + 1 if monthly else values
    if digits.min() >= 1800_01_01 and digits.max() <= 2200_12_31 and not (values % 1).any():
        stamps = pd.to_datetime(digits.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        if not stamps.hasnans:
            return stamps
    low, high = values.min(), values.max()
    if low >= 10_000 and high <= 80_000 and re.fullmatch(r"date[\s_]*(time)?", name, re.IGNORECASE):
        return _SPREADSHEET_EPOCH + pd.to_timedelta(np.round(values * 86_400_000), "ms")
    return values


def _written_dates(column: Column, dayfirst: bool | None) -> pd.Index:
    column.refuse(np.array([len(text) > 80 for text in column.text]), "is not a number or a date")
    iso_shaped = np.array([bool(re.match(r"\d{4}-\d\d", text)) for text in column.text])
    if iso_shaped.mean() > 0.5:
        stamps = _iso([text.replace(" UTC", "Z") for text in column.text])
        zoned = np.array([bool(_ZONE.search(text)) for text in column.text])
        if zoned.any() or (iso_shaped.all() and not stamps.hasnans):
            column.refuse(stamps.isna() | ~iso_shaped, "is not a date like the others")
            column.refuse(~zoned & zoned.any(), "has no time zone, but other rows do")
            return stamps
    parts = pd.DataFrame(
        [_DATE_AND_CLOCK.fullmatch(text).groups() for text in column.text],  # type: ignore[union-attr]
        columns=["date", "hours", "minutes", "seconds", "half"],
    )
    clock = _clock(parts)
    if (parts["date"] == "").mean() > 0.5:
        return _durations(column, parts, clock)
    column.refuse(clock > pd.Timedelta(1, "days"), "has an hour past 24")
    return _days(column, parts["date"], dayfirst) + clock


def _clock(parts: pd.DataFrame) -> pd.TimedeltaIndex:
    hours, minutes = (parts[name].astype(float).fillna(0) for name in ("hours", "minutes"))
    seconds = parts["seconds"].fillna("0").str.replace(",", ".").astype(float)
    half = parts["half"].fillna("").str.lower()
    hours = hours.where(half == "", hours % 12 + 12 * (half == "p"))
    return pd.to_timedelta((hours * 3600 + minutes * 60 + seconds).to_numpy(), "s")


def _durations(column: Column, parts: pd.DataFrame, clock: pd.TimedeltaIndex) -> pd.TimedeltaIndex:
    column.refuse((parts["date"] != "").to_numpy(), "is not a time like the others")
    column.refuse(
        (parts["seconds"].isna() & parts["half"].isna()).to_numpy(),
        "could be hours:minutes or minutes:seconds. Pass date_format='%H:%M' or '%M:%S'",
    )
    return clock


def _days(column: Column, dates: pd.Series, dayfirst: bool | None) -> pd.DatetimeIndex:
    """Try each order of day, month and year on the whole column; exactly one reading must fit."""
    codes, distinct = pd.factorize(dates)
    if dayfirst is None and re.fullmatch(r"\d+\.\s?\d+\.\s?\d+", distinct[0]):
        dayfirst = True  # nobody writes the month first with dots
    formats = [*_UNMISTAKABLE]
    formats += _DAY_FIRST if dayfirst in (None, True) else ()
    formats += _MONTH_FIRST if dayfirst in (None, False) else ()
    if dayfirst is None and re.fullmatch(r"\d\d-\d\d-\d\d", distinct[0]):
        formats.append("%y %m %d")
    fields = [
        " ".join(re.findall(r"\d+|[^\W\d_]+", _WORDS.sub("", text.lower()))) for text in distinct
    ]
    readings = {form: pd.to_datetime(fields, format=form, errors="coerce") for form in formats}
    form, best = min(readings.items(), key=lambda reading: reading[1].isna()[codes].sum())
    column.refuse(
        best.isna()[codes],
        "is not a number or a date like the others. For unusual dates, pass date_format=",
    )
    for other in readings.values():
        if not other.hasnans and (differs := (other != best)[codes]).any():
            row = differs.argmax()
            raise column.error(
                row,
                f"could be {best[codes[row]]:%d %B %Y} or {other[codes[row]]:%d %B %Y}. "
                "Pass dayfirst=True, dayfirst=False or date_format=",
            )
    if "%y" in form and best.max().year - best.min().year > 50:
        raise column.error(best[codes].argmax(), "could be in either century. Write years in full")
    return best[codes]
