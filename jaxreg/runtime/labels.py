"""The types of label and column name that JSON lacks, each as a list of simpler values."""

import datetime as dt
import importlib
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo


class Label(NamedTuple):
    type: str  # as "package.Class", so that pandas need not be imported to recognise its types
    parts: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any]


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _moment(value: Any) -> list[Any]:
    """ISO 8601 has only the offset from UTC, so the zone's name goes beside it."""
    return [value.isoformat(), getattr(value.tzinfo, "key", None)]


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment if zone is None else moment.astimezone(ZoneInfo(zone))


def _text(value: Any) -> list[str]:
    return [str(value)]


LABELS = {
    "bytes": Label("builtins.bytes", lambda b: [b.hex()], bytes.fromhex),
    "decimal": Label("decimal.Decimal", _text, Decimal),
    "fraction": Label("fractions.Fraction", Fraction.as_integer_ratio, Fraction),
    "uuid": Label("uuid.UUID", _text, UUID),
    "date": Label("datetime.date", _text, dt.date.fromisoformat),
    "time": Label("datetime.time", _text, dt.time.fromisoformat),
    "datetime": Label(
        "datetime.datetime",
        _moment,
        lambda text, zone: _in_zone(dt.datetime.fromisoformat(text), zone),
    ),
    "timedelta": Label(
        "datetime.timedelta", lambda t: [t.days, t.seconds, t.microseconds], dt.timedelta
    ),
    "pandas_timestamp": Label(
        "pandas.Timestamp",
        lambda t: [*_moment(t), t.unit],
        lambda text, zone, unit: _in_zone(_pandas().Timestamp(text), zone).as_unit(unit),
    ),
    "pandas_timedelta": Label(
        "pandas.Timedelta", lambda t: [t.to_timedelta64()], lambda t: _pandas().Timedelta(t)
    ),
    "pandas_period": Label(
        "pandas.Period",
        lambda p: [p.ordinal, p.freqstr],
        lambda ordinal, freq: _pandas().Period(ordinal=ordinal, freq=freq),
    ),
    "pandas_interval": Label(
        "pandas.Interval",
        lambda i: [i.left, i.right, i.closed],
        lambda *parts: _pandas().Interval(*parts),
    ),
    "pandas_na": Label("pandas.NAType", lambda _: [], lambda: _pandas().NA),
    "pandas_nat": Label("pandas.NaTType", lambda _: [], lambda: _pandas().NaT),
}

_TAGS = {label.type: tag for tag, label in LABELS.items()}


def label_tag(value: Any) -> str | None:
    cls = type(value)
    return _TAGS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")
