import numpy as np
import pytest
import torch
from torch.testing import assert_close

from normlib import audit
from normlib.lab.puzzles import mystery


@pytest.mark.parametrize("row", [torch.arange(8), np.arange(8), list(range(8))])
def test_whole_numbers_are_a_fair_probe(row):
    assert_close(mystery(row), mystery(torch.arange(8.0)))


@pytest.mark.parametrize("x", [torch.ones(7), 3.0, torch.ones(8, dtype=torch.complex64)])
def test_a_bad_probe_never_reaches_the_formula(x):
    with pytest.raises(ValueError, match="last axis of 8") as caught:
        mystery(x)
    assert caught.traceback[-1].name == "mystery"


def test_behaviour_settles_the_whole_formula():
    spec = audit.identify(mystery, torch.randn(2, 8))
    assert spec.correction is not None and spec.eps > 0 and spec.gain == 1
