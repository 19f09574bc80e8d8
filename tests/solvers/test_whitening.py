"""The two ways to whiten columns, on designs without full rank."""

import numpy as np
import pytest

from confsens.formula.design import compute_whitener, fit_whitening

X, Z, WEIGHTS = np.random.default_rng(0).uniform(1, 2, size=(3, 50))
COLUMNS = np.array([np.full(50, 0.1), X, 2 * X - 1, Z])


@pytest.mark.parametrize(
    ("center", "is_constant_kept"), [(None, False), (np.zeros(4), True)]
)
def test_whitening_drops_the_later_of_aliased_columns(center, is_constant_kept):
    whitening = fit_whitening(COLUMNS, WEIGHTS, center)
    assert whitening.is_kept.tolist() == [is_constant_kept, True, False, True]
    whitened = whitening.matrix @ (COLUMNS - whitening.center[:, None])
    gram = whitened * WEIGHTS @ whitened.T / WEIGHTS.sum()
    np.testing.assert_allclose(gram, np.eye(len(gram)), atol=1e-10)


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_whitener_separates_the_span_from_the_null_space(penalty):
    gram = COLUMNS @ COLUMNS.T
    vectors, is_spanned = compute_whitener(gram, relative=1e-10, penalty=penalty)
    whitener, (null_vector,) = vectors[is_spanned], vectors[~is_spanned]
    whitened = whitener @ (gram + penalty * np.eye(4)) @ whitener.T
    np.testing.assert_allclose(whitened, np.eye(3), atol=1e-8)
    np.testing.assert_allclose(null_vector @ COLUMNS, 0, atol=1e-8)
    assert np.linalg.norm(null_vector) == pytest.approx(1)
