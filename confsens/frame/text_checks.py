"""Checks for text columns that hold numbers, dates or ambiguous labels."""

import re
from typing import Any

import pandas as pd

from confsens.errors import DataError
from confsens.spec.validation import format_items

_NUMBER_REGEX = re.compile(r"[\s($€£'+−–-]*[\d.,]*\d[\d.,\s'’]*(e[+-]?\d+)?[%)$€£\s-]*")
_QUANTITY_REGEX = re.compile(r"[<>≤≥~]?\s*[+−-]?[\d.,]*\d\s*([^\d\s]\D{0,12}2?)?")
# Up to this many distinct values, text such as "10 mg" or "<5" is a valid label.
_MAX_QUANTITY_LABELS = 20
_DATE_REGEX = re.compile(r"\s*\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ T].*)?")
MAX_CHECKED_LEVELS = 5000


def normalize_label(label: Any) -> str:
    """Return `label` as case-folded text without surrounding spaces."""
    return str(label).strip().casefold()


def check_unambiguous_labels(labels: list[Any], name: Any) -> None:
    """Raise DataError if two distinct `labels` are equal after normalisation."""
    first_labels: dict[str, Any] = {}
    for label in labels:
        first = first_labels.setdefault(normalize_label(label), label)
        if first is not label:
            raise DataError(
                f"Column {name!r} has the labels {format_items([first, label])}, which "
                "differ only in case, surrounding spaces or type. If they are the same "
                "label, normalise the spelling, e.g. with .str.strip().str.lower(). If "
                "they are distinct, declare that with .astype('category')."
            )


def check_not_numeric_text(levels: list[Any], name: str) -> None:
    """Raise DataError if most `levels` are numbers or dates stored as text."""
    texts = [x for x in levels if isinstance(x, str)]
    dates = [x for x in texts if _DATE_REGEX.fullmatch(x)]
    if 2 * len(dates) > len(levels):
        raise DataError(
            f"{name!r} holds dates as text, such as {dates[0]!r}. Convert them to a "
            "number, such as days since entry."
        )
    labels = [x for x in texts if not _NUMBER_REGEX.fullmatch(x.lower())]
    if len(texts) > _MAX_QUANTITY_LABELS:
        labels = [x for x in labels if not _QUANTITY_REGEX.fullmatch(x.strip())]
    if texts and 2 * len(labels) <= len(levels):
        example = next((x for x in labels + texts if not is_numeric_text(x)), texts[0])
        raise DataError(
            f"{name!r} holds numbers stored as text, such as {example!r}, so each "
            f"value would become a separate level. {suggest_conversion(example)}, or "
            f"write C({name}) for labels."
        )


def suggest_conversion(example: Any) -> str:
    """Return the remedy for a text column. `example` is non-numeric if any value is."""
    if is_numeric_text(example):
        return "Convert it with pd.to_numeric"
    return (
        "Replace such values with numbers (for a number format or a missing-value "
        "marker, pass decimal=, thousands= or na_values= to read_csv)"
    )


def is_numeric_text(text: Any) -> bool:
    return bool(pd.notna(pd.to_numeric(str(text), errors="coerce")))
