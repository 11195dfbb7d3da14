"""Imported once by the server that forks test processes, so that none waits for imports."""

import numpy as np
import pytest  # noqa: F401

import dkm.cli
import dkm.jobs.fit  # noqa: F401
from dkm import KMeans

# Loads the kernels. So small a fit starts no thread, which a fork would lose.
KMeans(2, init="forgy").fit(np.random.default_rng(0).random((9, 8), dtype=np.float32))
