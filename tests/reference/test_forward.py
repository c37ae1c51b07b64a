import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

from normlib import batch_norm, layer_norm, partial_rms_norm, rms_norm

ALL = [layer_norm, rms_norm, partial_rms_norm, batch_norm]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_hand_values():
    x = np.array([1, 2, 3, 4])
    assert_allclose(layer_norm(x, eps=1), np.array([-1.5, -0.5, 0.5, 1.5]) / 1.5)
    assert_allclose(rms_norm(x, eps=1.5), x / 3)
    assert_allclose(partial_rms_norm(x, eps=1.5, k=2), x / 2)
    assert_allclose(batch_norm(x[:, None], [3], [1], eps=1).ravel(), [-2, 0, 2, 4], atol=1e-15)


@pytest.mark.parametrize(("axis", "order"), [(-1, (0, 1, 2)), (0, (1, 2, 0)), ((2, 0), (1, 0, 2))])
def test_any_axes_match_torch(rng, axis, order):
    x = rng.normal(2, 3, (3, 4, 5))
    moved = torch.tensor(x.transpose(order))
    shape = moved.shape[-np.size(axis) :]
    gamma, beta = rng.normal(size=(2, *shape))
    want = F.layer_norm(moved, shape, torch.tensor(gamma), torch.tensor(beta), 0.1)
    assert_allclose(layer_norm(x, gamma, beta, 0.1, axis=axis).transpose(order), want)
    want = F.rms_norm(moved, shape, torch.tensor(gamma), 0.1).numpy() + beta
    assert_allclose(rms_norm(x, gamma, 0.1, beta=beta, axis=axis).transpose(order), want)


@pytest.mark.parametrize("feature_axis", [0, 1, -1])
def test_batch_norm_matches_torch(rng, feature_axis):
    x = rng.normal(2, 3, (3, 4, 5))
    gamma, beta = rng.normal(size=(2, x.shape[feature_axis]))
    moved = torch.tensor(np.moveaxis(x, feature_axis, 1))
    want = F.batch_norm(moved, None, None, torch.tensor(gamma), torch.tensor(beta), True)
    got = batch_norm(x, gamma, beta, feature_axis=feature_axis)
    assert_allclose(np.moveaxis(got, feature_axis, 1), want)


@pytest.mark.parametrize("padding", [0.0, 1e300, np.nan, np.inf])
def test_mask_is_the_same_as_dropping_the_padding(rng, padding):
    x, mask, beta = rng.normal(size=(3, 5, 2)), rng.random((3, 5)) < 0.6, [1, 2]
    x[~mask] = padding
    y = batch_norm(x, beta=beta, mask=mask)
    assert_allclose(y[mask], batch_norm(x[mask], beta=beta))
    assert_array_equal(y[~mask], 0)
    assert_array_equal(batch_norm(x, beta=beta, mask=np.zeros_like(mask)), 0)


@pytest.mark.parametrize(
    ("n", "p", "k"),
    [(100, 0.07, 7), (6, 5 / 6, 5), (8, 0.0625, 1), (512, 0.0625, 32), (10, 0.11, 2), (9, 1, 9)]
    + [(10, 1e-12, 1), (9, Fraction(1, 3), 3), (100, 0.0700001, 8)],
)
def test_k_is_the_exact_ceiling(n, p, k):
    x = np.arange(1.0, n + 1)
    assert_allclose(partial_rms_norm(x, eps=0, p=p), x / np.sqrt(np.mean(x[:k] ** 2)))


@pytest.mark.parametrize("norm", ALL)
def test_dtypes(norm):
    for dtype in (np.float16, np.float32, np.float64, np.longdouble):
        assert norm(np.ones((2, 3), dtype), np.ones(3)).dtype == dtype
    assert norm([[1, 2], [3, 5]]).dtype == np.float64
    x = np.array([[0, 255], [200, 3]], np.uint8)
    assert_array_equal(norm(x), norm(x.astype(float)))


@pytest.mark.parametrize("norm", ALL)
def test_empty_and_read_only_input(norm, rng):
    assert norm(np.ones((0, 3))).shape == (0, 3)
    assert norm(np.ones((3, 0))).shape == (3, 0)
    x, gamma = rng.normal(size=(4, 3))[::-1], rng.normal(size=3)
    x.flags.writeable = gamma.flags.writeable = False
    assert_array_equal(norm(x, gamma), norm(x.copy(), gamma))


@pytest.mark.parametrize("norm", ALL)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gamma": np.ones(1)}, ValueError, r"gamma must have shape \(3,\).*got shape \(1,\)"),
        ({"gamma": np.ones((1, 3))}, ValueError, r"got shape \(1, 3\)"),
        ({"beta": 0.0}, ValueError, r"beta must have shape \(3,\).*got shape \(\)"),
        ({"eps": -1e-5}, ValueError, "at least 0, got -1e-05"),
        ({"eps": np.nan}, ValueError, "finite.*got nan"),
        ({"eps": "1e-5"}, TypeError, "real number, got '1e-5'"),
        ({"x": np.ones((2, 3), complex)}, TypeError, "real numbers, got complex128"),
        ({"x": [["a"]]}, TypeError, "real numbers"),
        ({"x": np.ma.masked_equal([[1, 2]], 1)}, TypeError, "masked entries"),
        ({"x": 3.0}, ValueError, "axis"),
    ],
)
def test_bad_input(norm, arguments, error, message):
    with pytest.raises(error, match=message):
        norm(**{"x": np.ones((2, 3)), **arguments})


@pytest.mark.parametrize(
    ("norm", "arguments", "error", "message"),
    [
        (layer_norm, {"axis": 2}, ValueError, "from -2 to 1.*got 2"),
        (rms_norm, {"axis": (1, -1)}, ValueError, "each once"),
        (rms_norm, {"axis": ()}, ValueError, "one or more"),
        (layer_norm, {"axis": None}, TypeError, "got None"),
        (batch_norm, {"feature_axis": -3}, ValueError, "from -2 to 1.*got -3"),
        (batch_norm, {"feature_axis": (0, 1)}, TypeError, "one integer"),
        (batch_norm, {"mask": [1, 0]}, TypeError, "boolean.*got int"),
        (batch_norm, {"mask": [True]}, ValueError, r"mask must have shape \(2,\)"),
        (partial_rms_norm, {"p": 6.25}, ValueError, r"got 6.25. For 6.25%, write p=0.0625"),
        (partial_rms_norm, {"p": 0}, ValueError, r"\(0, 1\], got 0"),
        (partial_rms_norm, {"p": np.nan}, ValueError, "got nan"),
        (partial_rms_norm, {"k": 4}, ValueError, "between 1 and the 3.*got 4"),
        (partial_rms_norm, {"k": 0}, ValueError, "got 0"),
        (partial_rms_norm, {"k": 0.5}, TypeError, "use p"),
    ],
)
def test_bad_options(norm, arguments, error, message):
    with pytest.raises(error, match=message):
        norm(np.ones((2, 3)), **arguments)


def test_float32_layer_norm_needs_at_most_six_times_its_inputs_memory():
    x = np.random.default_rng(0).standard_normal((512, 768), dtype=np.float32)
    tracemalloc.start()
    layer_norm(x, x[0], x[1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2 * x.nbytes < peak < 6 * x.nbytes
