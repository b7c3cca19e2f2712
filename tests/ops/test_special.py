"""The special functions over their whole range, against SciPy in float64."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import nbtrace as nt
from nbtrace.ops.special import ULPS

SIZES = np.geomspace(1e-30, 1e6, 3000)
NEAR = np.linspace(-8, 8, 3001)[1::2]
SHARES = np.concatenate([np.geomspace(1e-30, 0.5, 3000), 1 - np.geomspace(1e-7, 0.5, 3000)])

# The points, and the size below which an error is absolute. Beyond 8, SciPy's own tails of the
# normal distribution are further off than that.
RANGES = {
    "erfc": (NEAR, 0),
    "erfcx": (np.concatenate([NEAR, SIZES]), 0),
    "ndtr": (NEAR, 0),
    "log_ndtr": (np.concatenate([NEAR, -SIZES]), 0),
    "ndtri": (SHARES, 0),
    "erfinv": (np.concatenate([SHARES, -SHARES]), 0),
    "gammaln": (np.concatenate([NEAR, SIZES]), 1),
    "digamma": (np.concatenate([NEAR, SIZES]), 1),
    "expit": (10 * NEAR, 0),
    "logit": (SHARES, 0),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", RANGES)
def test_accuracy(name, dtype):
    function, (points, least) = getattr(scipy.special, name), RANGES[name]
    x, error = points.astype(dtype), ULPS * np.finfo(dtype).eps
    np.testing.assert_allclose(
        nt.trace(function)(x), function(x.astype("f8")), error, error * least
    )


@pytest.mark.slow
def test_the_coefficients_are_current():
    script = Path(__file__).parents[2] / "scripts/derive_special.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
