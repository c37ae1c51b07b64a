"""What only the book needs: set-up, data, small models, experiments and figures."""

import sys

from normlib.lab import _book
from normlib.lab._exercises import exercise, expect, rejected
from normlib.lab._notebook import array, seed, start
from normlib.lab._running import experiment as _experiment
from normlib.lab._running import record as _record
from normlib.lab._running import training as _training
from normlib.lab._running.experiment import Experiment
from normlib.lab._running.record import Record, recorded

# Stored pickles and copies of _config.yml know these modules by these names.
sys.modules["normlib.lab._experiment"] = _experiment
sys.modules["normlib.lab._record"] = _record
sys.modules["normlib.lab._training"] = _training
sys.modules["normlib.lab._sphinx"] = _book

__all__ = [
    "Experiment",
    "Record",
    "array",
    "exercise",
    "expect",
    "recorded",
    "rejected",
    "seed",
    "start",
]
