"""Fitting the user's scikit-learn estimators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.errors import ConfsensError
from confsens.formula.design import Design
from confsens.randomness import Stream, make_generator
from confsens.validation import (
    format_items,
    get_tags,
    iter_components,
    list_frozen_components,
)


def is_probabilistic_classifier(estimator: Any) -> bool:
    """Return whether `estimator` is a classifier, so that it needs `predict_proba`.

    Some classifiers, such as `StackingClassifier`, have that method only once fitted.
    """
    estimator_type = getattr(get_tags(estimator), "estimator_type", None)
    return estimator_type == "classifier" or hasattr(estimator, "predict_proba")


def require_classifier(estimator: Any) -> None:
    if not is_probabilistic_classifier(estimator):
        raise _build_probability_error(estimator)


def fit_mean_model(
    estimator: Any, design: Design, target: FloatArray, weights: FloatArray, seed: int
) -> Callable[[Design], FloatArray]:
    """Fit the conditional mean of `target`, and return its prediction function.

    A classifier needs `target` in [0, 1]. Each row is passed once for each class,
    weighted by that class's proportion.
    """
    if np.ptp(target) == 0:
        return partial(_predict_constant, target[0])
    weights = weights / weights.mean()
    if not is_probabilistic_classifier(estimator):
        return _fit_estimator(estimator, design, target, weights, seed).predict_mean
    proportions = np.concatenate([1 - target, target])
    positive = np.flatnonzero(proportions > 0)
    classes, rows = np.divmod(positive, len(target))
    weights = weights[rows] * proportions[positive]
    model = _fit_estimator(estimator, design.take_rows(rows), classes, weights, seed)
    return model.predict_probability


def _predict_constant(value: float, design: Design) -> FloatArray:
    return np.full(design.n_rows, value)


def predict_class_probabilities(
    estimator: Any,
    design: Design,
    class_codes: IntArray,
    weights: FloatArray,
    splits: list[IntArray],
    seed: int,
) -> FloatArray:
    """Return out-of-fold (classes, rows) probabilities, averaged over `splits`."""
    require_classifier(estimator)
    rows = np.arange(len(class_codes))
    pairs = [(rows[s != f], rows[s == f]) for s in splits for f in np.unique(s)]
    total = np.zeros((int(class_codes.max()) + 1, len(rows)))
    for train, test in pairs or [(rows, rows)]:
        train = train if len(train) else test
        classes = np.unique(class_codes[train])
        if len(classes) == 1:
            total[classes[0], test] += 1
            continue
        training_weights = weights[train] / weights[train].mean()
        model = _fit_estimator(
            estimator,
            design.take_rows(train),
            class_codes[train],
            training_weights,
            seed,
        )
        if not np.array_equal(model.estimator.classes_, classes):
            raise ConfsensError(
                f"{type(estimator).__name__} has the classes "
                f"{format_items(model.estimator.classes_)} after a fit on the action "
                f"codes {format_items(classes)}. For a model that is already fitted, "
                "add its probabilities to the data and use logged()."
            )
        predicted = model.call_method("predict_proba", design.take_rows(test))
        total[np.ix_(classes, test)] += predicted.T
    total /= max(len(splits), 1)
    # An observed class has a positive probability, and n rows resolve at least 1/n.
    total[class_codes, rows] = np.maximum(total[class_codes, rows], 1 / len(rows))
    return total / total.sum(axis=0)


@dataclass(frozen=True, eq=False)
class _FittedEstimator:
    estimator: Any
    uses_frame: bool

    def predict_mean(self, design: Design) -> FloatArray:
        return np.ravel(self.call_method("predict", design))

    def predict_probability(self, design: Design) -> FloatArray:
        return self.call_method("predict_proba", design)[:, 1]

    def call_method(self, method: str, design: Design) -> FloatArray:
        """Return the result of `predict` or `predict_proba` on `design`."""
        errors = []
        # An estimator may accept a frame in `fit` and still index it as an array here.
        for as_frame in dict.fromkeys([self.uses_frame, False]):
            try:
                features = _get_features(design, as_frame)
                predictions = getattr(self.estimator, method)(features)
                return np.asarray_chkfinite(predictions, dtype=float)
            except Exception as error:
                errors.append(error)
        cause = errors[0]
        raise _build_call_error(self.estimator, method, design, cause) from cause


def _get_features(design: Design, as_frame: bool) -> FloatArray | pd.DataFrame:
    """Return a (rows, columns) matrix with at least one column."""
    if not design.n_columns:
        return np.zeros((design.n_rows, 1))
    if as_frame and design.column_names:
        return pd.DataFrame(design.dense.T, columns=list(design.column_names))
    return design.dense.T


def _fit_estimator(
    estimator: Any, design: Design, target: np.ndarray, weights: FloatArray, seed: int
) -> _FittedEstimator:
    """Fit a seeded clone. `weights` are the expected numbers of copies of the rows.

    Signatures do not show what a composite estimator accepts, so the inputs are tried
    in turn: a frame before an array (XGBoost rejects names such as "g[T.b]"), and
    `sample_weight` before resampled rows, which never replace the user's weights.
    """
    rng = make_generator(seed, Stream.ESTIMATOR_ROWS)
    # Rows arrive sorted, which would bias an estimator's own unshuffled folds.
    order = rng.permutation(len(target))
    is_classifier = is_probabilistic_classifier(estimator)
    samples: list[tuple[IntArray, dict[str, FloatArray]]] = [(order, {})]
    if np.ptp(weights) > 0:
        samples = []
        if _uses_weights_throughout(estimator):
            samples.append((order, {"sample_weight": weights[order] / weights.mean()}))
        if not design.has_sampling_weights:
            rows = _resample_rows(weights, target if is_classifier else None, rng)
            samples.append((rows, {}))
    if not samples:
        raise ConfsensError(
            f"With weights=, {type(estimator).__name__} must accept sample_weight, as "
            "must each predictor and scorer inside it. Change the estimator, or use a "
            "formula."
        )
    # A frozen component warns about names if it was fitted without them.
    frozen = list_frozen_components(estimator)
    accepts_names = all(hasattr(each, "feature_names_in_") for each in frozen)
    layouts = list(dict.fromkeys([accepts_names, False]))
    has_symbols = not all(map(str.isidentifier, design.column_names))
    if has_symbols and len(list(iter_components(estimator))) == 1:
        layouts.reverse()  # LightGBM prints an error for each name that it rejects
    for rows, options in samples:
        errors = []
        for as_frame in layouts:
            model = _clone_for_fit(estimator, seed, is_weighted=bool(options))
            features = _get_features(design.take_rows(rows), as_frame)
            try:
                model.fit(features, target[rows], **options)
            except Exception as error:
                errors.append(error)
                continue
            if is_classifier and not hasattr(model, "predict_proba"):
                raise _build_probability_error(estimator)
            return _FittedEstimator(model, as_frame)
    hint = " With weights=, it must accept sample_weight." if options else ""
    raise _build_call_error(estimator, "fit", design, errors[0], hint) from errors[0]


def _clone_for_fit(estimator: Any, seed: int, is_weighted: bool) -> Any:
    """Return a seeded clone, whose pipelines take `sample_weight` by that name."""
    from sklearn import clone, get_config
    from sklearn.pipeline import Pipeline

    model = clone(estimator)
    for component in iter_components(model):
        if hasattr(component, "get_params"):
            if component.get_params(deep=False).get("random_state", 0) is None:
                component.set_params(random_state=seed % 2**32)
        elif getattr(component, "random_state", 0) is None:  # a splitter
            component.random_state = seed % 2**32
        if (
            is_weighted
            and isinstance(component, Pipeline)
            and not get_config()["enable_metadata_routing"]
        ):
            component.__class__ = _derive_weighted_pipeline(component.__class__)
    return model


def _derive_weighted_pipeline(base: Any) -> type:
    """A search or a calibrator ignores weights that are named `step__sample_weight`."""

    class WeightedPipeline(base):
        def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
            if sample_weight is None:
                return super().fit(X, y)
            keyword = f"{self.steps[-1][0]}__sample_weight"
            return super().fit(X, y, **{keyword: sample_weight})

    return WeightedPipeline


def _uses_weights_throughout(estimator: Any) -> bool:
    """Return False if a wrapper could accept weights that one of its parts ignores."""
    functions = []
    for component in iter_components(estimator):
        if hasattr(component, "predict"):
            functions.append(component.fit)
        if callable(scoring := getattr(component, "scoring", None)):
            functions.append(scoring)
    return all(
        any(
            parameter.name == "sample_weight" or parameter.kind == parameter.VAR_KEYWORD
            for parameter in signature(function).parameters.values()
        )
        for function in functions
    )


def _resample_rows(
    weights: FloatArray, classes: IntArray | None, rng: np.random.Generator
) -> IntArray:
    """Repeat each row by its weight, rounded at random. Every class keeps a row."""
    counts = (weights + rng.random(len(weights))).astype(np.intp)
    groups = np.zeros(len(weights), dtype=np.intp) if classes is None else classes
    heaviest_rows = pd.Series(weights).groupby(groups).idxmax().to_numpy()
    counts[heaviest_rows] = counts[heaviest_rows].clip(1)
    return rng.permutation(np.repeat(np.arange(len(weights)), counts))


def _build_probability_error(estimator: Any) -> ConfsensError:
    return ConfsensError(
        f"{type(estimator).__name__} has no predict_proba, so it cannot estimate "
        "probabilities. Use a classifier that has, or wrap one in "
        "CalibratedClassifierCV."
    )


def _build_call_error(
    estimator: Any, method: str, design: Design, error: Exception, hint: str = ""
) -> ConfsensError:
    has_nan = np.isnan(design.dense).any(axis=1)
    if has_nan.any():
        hint += (
            f" Values of {format_items(np.compress(has_nan, design.column_names))} are "
            "missing: add an imputer, or pass missing='drop'."
        )
    return ConfsensError(
        f"{type(estimator).__name__}.{method} failed on {design.n_rows:,} rows with "
        f"the columns [{format_items(design.column_names)}]: "
        f"{str(error).strip().rstrip('.')}.{hint} Change the estimator, or use a "
        "formula."
    )
