"""Conversion of a step's features to and from the schema."""

import ast
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from confsens.data.features import Features
from confsens.data.time_grid import TimeGrid
from confsens.formula.design import MAX_COLUMNS
from confsens.formula.matrices import DesignEncoding
from confsens.formula.parsing import Formula
from confsens.frame.text_checks import normalize_label
from confsens.storage import schema
from confsens.storage.checks import (
    build_matrix,
    check_condition,
    check_limit,
    check_unique,
    get_item,
)
from confsens.storage.expression_checker import MAX_STEP_LENGTH
from confsens.storage.factors import (
    DecodedFactor,
    Functions,
    decode_factor,
    encode_factor,
    parse_factor_text,
)
from confsens.storage.values import (
    decode_labels,
    decode_value,
    encode_value,
    encode_values,
)


def encode_features(features: Features) -> schema.Features:
    encoding, factors = features.encoding, features.formula.factors
    levels = {**encoding.levels, **features.levels}
    indices = {factor: index for index, factor in enumerate(factors)}
    return schema.Features(
        features.formula.text,
        [encode_factor(f, levels.get(f), encoding.transform_state) for f in factors],
        [[indices[factor] for factor in term] for term in features.formula.terms],
        list(_encode_categories(features)),
        list(encoding.names),
        [
            [
                schema.BlockFactor(
                    indices[factor],
                    None if contrast is None else contrast.astype(float).tolist(),
                )
                for factor, contrast in block
            ]
            for block in encoding.blocks
        ],
        _encode_time_grid(features.time_grid),
    )


def decode_features(record: schema.Features, functions: Functions) -> Features:
    check_unique([factor.expression for factor in record.factors], "factors")
    factors = [decode_factor(factor, functions) for factor in record.factors]
    length = sum(factor.length for factor in factors)
    check_limit(length, MAX_STEP_LENGTH, "The total length of a step's expressions")
    terms = tuple(
        tuple(get_item(factors, index, "A term's factor").expression for index in term)
        for term in record.terms
    )
    check_unique(terms, "terms")
    formula = Formula(record.formula, None, terms, True)
    check_condition(len(formula.factors) == len(factors), "A factor is in no term.")
    levels = {f.expression: f.levels for f in factors if f.levels is not None}
    state = {key: x for factor in factors for key, x in factor.transform_state.items()}
    state |= {("checked", factor.text): True for factor in levels}
    for entry in record.categories:
        labels = pd.Index(
            decode_labels(entry.labels, "labels"),
            dtype=np.float32 if entry.is_float32 else None,
            tupleize_cols=False,
        )
        dtype = pd.CategoricalDtype(labels, entry.ordered)
        state["labels", decode_value(entry.column)] = dtype
    blocks = _decode_blocks(record, factors)
    block_terms = tuple(tuple(factor for factor, _ in block) for block in blocks)
    encoding = DesignEncoding(
        formula=Formula(record.formula, None, block_terms, True),
        names=tuple(record.design_columns),
        terms=(),  # only fitting reads the term of each column
        blocks=blocks,
        levels=levels,
        group_term=(),
        group_keys=np.zeros(0, dtype=np.int64),
        transform_state=state,
    )
    main_effects = [term[0] for term in terms if len(term) == 1]
    features = Features(
        formula,
        {f: levels[f] for f in main_effects if f in levels},
        encoding,
        time_grid=_decode_time_grid(record.time_grid),
    )
    check_unique(features.names, "The list of feature names")
    return features


def _encode_time_grid(grid: TimeGrid) -> schema.TimeGrid | None:
    if grid == TimeGrid():
        return None
    return schema.TimeGrid(
        grid.start, grid.interval, grid.kind, encode_values(grid.labels)
    )


def _decode_time_grid(record: schema.TimeGrid | None) -> TimeGrid:
    if record is None:
        return TimeGrid()
    labels = tuple(decode_labels(record.labels, "time_grid.labels"))
    if record.start is not None:
        limit = pd.Timedelta.max.total_seconds()
        check_condition(
            record.start in range(len(labels))
            if record.kind == "label"
            else record.kind == "number" or abs(record.start) < limit,
            f"time_grid.start is out of range for the kind {record.kind!r}.",
        )
    return TimeGrid(record.start, record.interval, record.kind, labels)


def _decode_blocks(
    record: schema.Features, factors: list[DecodedFactor]
) -> tuple[Any, ...]:
    blocks, block_widths = [], []
    for block in record.design_blocks:
        parts, widths = [], []
        for entry in block:
            factor = get_item(factors, entry.factor, "A block's factor")
            contrast, width = None, factor.width
            check_condition(
                len(entry.contrast or ()) == len(factor.levels or ()),
                f"The contrast of {factor.expression.text!r} must have one row per "
                "level.",
            )
            if entry.contrast:
                width = len(entry.contrast[0])
                contrast = build_matrix(entry.contrast, width, "contrast")
            parts.append((factor.expression, contrast))
            widths.append(width)
        blocks.append(tuple(parts))
        block_widths.append(widths)
    count = sum(math.prod(1 if x is None else x for x in w) for w in block_widths)
    is_lower_bound = any(None in widths for widths in block_widths)
    name_count = len(record.design_columns)
    check_condition(
        count <= name_count if is_lower_bound else count == name_count,
        f"design_blocks has {count} columns, but design_columns has {name_count}.",
    )
    check_condition(
        name_count <= MAX_COLUMNS, f"design_columns exceeds {MAX_COLUMNS:,} entries."
    )
    return tuple(blocks)


def _encode_categories(features: Features) -> Iterator[schema.Categories]:
    """Yield the categories of each column, without text that predictions do not need.

    The fitted state has every distinct value of a text column, even of an identifier
    or an address that the formula only tests. Other fitted spellings of a required
    label are kept, so that `predict` does not reject them.
    """
    required_labels: set[str] = set()
    coded_columns = set()
    factors = features.formula.factors
    for factor in factors:
        nodes = list(ast.walk(parse_factor_text(factor.text)))
        values: list[Any] = [
            node.value for node in nodes if isinstance(node, ast.Constant)
        ]
        values += factor.variables.values()
        values += features.levels.get(factor, features.encoding.levels.get(factor, []))
        for value in values:
            items = value if pd.api.types.is_list_like(value) else [value]
            required_labels.update(
                normalize_label(x) for x in items if isinstance(x, str)
            )
        if any(isinstance(x, ast.Attribute) and x.attr == "cat" for x in nodes):
            coded_columns |= {reference.column for reference in factor.references}
        elif any(map(callable, factor.variables.values())):
            # A function receives text as text, but can read a categorical's codes.
            columns = {reference.column for reference in factor.references}
            coded_columns |= columns - features.text_columns
    for column in features.formula.columns:
        dtype = features.encoding.transform_state.get(("labels", column))
        if dtype is None:
            continue
        labels = list(dtype.categories)
        if not dtype.ordered and column not in coded_columns:
            labels = [
                x
                for x in labels
                if not isinstance(x, str) or normalize_label(x) in required_labels
            ]
        yield schema.Categories(
            encode_value(column),
            encode_values(labels),
            bool(dtype.ordered),
            bool(dtype.categories.dtype == np.float32),
        )
