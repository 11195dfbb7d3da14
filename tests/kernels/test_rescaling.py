import numpy as np
from numpy.testing import assert_array_max_ulp

from dkm.kernels.rescaling import as_floats, log1p


def test_logarithms_are_within_two_ulps_of_numpys():
    random = np.random.default_rng(0)
    sizes = 10 ** random.uniform(-20, 20, 50_000)
    edges = [0, 5e-324, 1e-300, 1e150, np.nextafter(-1, 0), 2**0.5 - 1, 0.5**0.5 - 1]
    given = np.r_[edges, np.arange(3000), sizes, -sizes[sizes < 1], random.uniform(-1, 3, 50_000)]
    values, flat = as_floats(given)
    log1p(flat)
    assert_array_max_ulp(values, np.log1p(given), 2)
    assert values[0] == 0
