"""Google's and Azure's storage, emulated in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from skipping import require

HERE = Path(__file__).parent
ALONE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_inputs_outputs_and_secrets(tmp_path, scheme):
    require(shutil.which("unshare") and shutil.which("ip"), "needs util-linux and iproute2")
    require(subprocess.run([*ALONE, "true"]).returncode == 0, "needs to make network namespaces")
    if scheme == "az" and not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite, from npm")
    paths = os.pathsep.join(map(str, [HERE.parent, HERE.parent.parent]))
    done = subprocess.run(
        [*ALONE, sys.executable, HERE / "cloud_jobs.py", scheme, tmp_path],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
