"""Whether a column of text holds levels, or something that only failed to be read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any
from unicodedata import category, normalize

from jaxreg.runtime.feedback import listed, warn

_DIGITS = r"(?:\d+(?:[.,'’ _  ]\d+)*\.?|[.,]\d+)(?:[eE][-+]?\d+)?"
# One number amid anything else, such as a sign, a currency, accountants' brackets or a unit.
NUMBER = re.compile(rf"(?P<before>\D{{0,6}}?){_DIGITS}[-)]?\s*(?P<unit>[^\d\s]\D{{0,11}}[23]?)?")
# These are units even where few values have them.
UNITS = re.compile(r"|%|‰|°[CF]?|[KM]|[kmcµ]?[glms]|lbs?|oz|ft|in|mi|h|min|[KkMGT]B|[km]?Wh?|bn|k")
SIGNS = "-+−(<>~≤≥≈ "
# Before a number, only a currency is so short, as in "Rs. 35" or "kr 35". Capitals name a level, as
# in "SKU 35" or "CA 12", unless they are the code of a widely used currency.
ABBREVIATION = re.compile(
    r"(?!No)[^\W\d_][^\W\d_A-Z](\.| |\. )|(RM|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|HKD|SGD"
    r"|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|BRL|MXN|ZAR|KRW|IDR|THB|PHP|MYR|AED|SAR|PKR|NGN|KES|EGP) ?"
)
# One abbreviation or code that goes with so many numbers is their unit.
MANY = 10
# After a number these make a code, as in "2nd", "4B", "65+" or "18-24".
ORDINALS = ("st", "nd", "rd", "th")
CODES = re.compile("|".join([*ORDINALS, r"[A-Z]{1,2}\d?|[-+–_/].*"]))
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]m)?\s*(?:z|utc|[-+]\d\d:?\d\d)?"
DATE = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){{1,2}}"
    rf"|\d\d?\.? ?[^\W\d]{{3,9}}\.? ?(?:19|20)\d\d|\d{{4}}年\d\d?月\d\d?日|\d+ days?(?= \d)"
    rf"|(?:19|20)\d\d-(?:0\d|1[012])|(?:\d\d?(?:st|nd|rd|th|\.)?[- ])?{_MONTH}"
    rf"(?:[- ]\d\d?(?:st|nd|rd|th)?,?)?[- ](?:\d\d){{1,2}})(?:[t ,]+{_TIME})?|{_TIME}",
    re.IGNORECASE,
)
TOTAL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum):?\s*", re.IGNORECASE)
GAPS = {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none"}
GAPS |= {"missing", "unknown"}
# A column is judged by so many of its distinct values.
SAMPLE = 2000
# It is an id if it has at least so many rows, and this share of them are distinct. It is free text
# if half are, with so many words on average.
ID_ROWS, ID_SHARE, WORDS = 10, 0.9, 6
LEVELS = "If its values are levels, encode them as a categorical type, as by astype('category')."


class NotLevels(TypeError, ValueError):
    """The column's type is wrong, and its values show it."""


def refuse_unless_levels(column: Any, counts: Mapping[str, int]) -> None:
    """`counts` has the rows of each distinct value, in the order of their first."""
    sample = dict(islice(counts.items(), SAMPLE))
    values = {text: n for text, n in sample.items() if text.strip().lower() not in GAPS}

    def most(some: Iterable[str]) -> bool:
        some = list(some)
        return 2 * len(some) > len(values) or 2 * sum(map(values.__getitem__, some)) > sum(
            values.values()
        )

    def refuse(what: str, value: str, remedy: str) -> None:
        raise NotLevels(f"X's column {column!r} {what} {value!r:.60}. {remedy} {LEVELS}")

    if most(dates := [text for text in values if DATE.fullmatch(text.strip())]):
        remedy = "Parse it and pass numbers, such as the days since a start, or drop it."
        refuse("holds dates or times as text, such as", dates[0], remedy)
    if most(numbers := _numbers(values)):
        refuse(*_why_text(numbers, [text for text in sample if text not in numbers]))
    rows, words = sum(counts.values()), sum(len(text.split()) for text in sample)
    free_text = 2 * len(counts) > rows and words >= WORDS * len(sample)
    if rows >= ID_ROWS and (len(counts) >= ID_SHARE * rows or free_text):
        what = f"has {len(counts):,} distinct values in {rows:,} rows, like an id or free text:"
        refuse(what, next(iter(sample)), "Drop it, or turn the text into features, as TF-IDF does.")


def _numbers(values: Iterable[str]) -> dict[str, str]:
    """Those that are quantities, with their units. Quotes keep a spreadsheet from reading one."""
    matches = {text: NUMBER.fullmatch(text.strip().lstrip("=").strip("'\"")) for text in values}
    parts = {
        text: (match["before"].lstrip(SIGNS).rstrip("-+−"), match["unit"] or "")
        for text, match in matches.items()
        if match and not re.fullmatch(r"\d+\s*-\s*\D.*", text)
    }
    uses = Counter((before, unit.removesuffix("s")) for before, unit in parts.values())

    def is_unit(before: str, unit: str) -> bool:
        if any(category(character) == "Sc" for character in before + unit):
            return True
        count = uses[before, unit.removesuffix("s")]
        usual = count >= MANY and 2 * count > len(parts)
        if before:
            return (usual or before.isupper()) and bool(ABBREVIATION.fullmatch(before))
        if CODES.fullmatch(unit) and not UNITS.fullmatch(unit):
            return usual and unit not in ORDINALS
        return bool(UNITS.fullmatch(unit)) or usual or count == len(parts) > 1

    return {text: "".join(own) for text, own in parts.items() if is_unit(*own)}


def _why_text(numbers: dict[str, str], strays: list[str]) -> tuple[str, str, str]:
    for text, unit in numbers.items():
        if unit:
            return "holds numbers with a unit, such as", text, "Strip the unit, and convert it."
        if text.strip()[0] in "='\"":
            return "holds numbers in quotes, such as", text, "Strip those, and convert it."
    for text in numbers:
        if not _is_float(text):
            return (
                "holds numbers with a mark, like a decimal comma or thousands separator, such as",
                text,
                "Convert it, or read the file with pandas' decimal= or thousands=, or polars' "
                "decimal_comma=.",
            )
    if strays:
        return (
            "holds numbers, but also the text",
            strays[0],
            "If that means a gap, read the file with pandas' na_values= or polars' null_values=, "
            "and pass missing='mean'. If it is a heading or a total, drop its row.",
        )
    return "holds numbers as text, such as", next(iter(numbers)), "Convert it to numbers."


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def warn_alike(what: str, levels: Iterable[Any]) -> None:
    """Of levels that differ only in case, spaces, a full stop, or how Unicode spells them."""
    spellings = defaultdict(list)
    for level in levels:
        if isinstance(level, str):
            spellings["".join(normalize("NFKC", level).casefold().split()).rstrip(".")].append(
                level
            )
    if alike := [level for same in spellings.values() if len(same) > 1 for level in same]:
        warn(
            f"{what} that differ only in case, spaces or the like: "
            f"{listed(alike, 8)}. Each is fitted on its own. If they mean the same, merge "
            "them, as by str.strip() and str.lower()."
        )


def warn_total(column: Any, counts: Mapping[str, int]) -> None:
    for level in (level for level, rows in counts.items() if rows == 1 and TOTAL.fullmatch(level)):
        warn(
            f"X's column {column!r} has {level!r} in a single row. If that row sums up the others, "
            "drop it."
        )
