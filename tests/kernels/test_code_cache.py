"""Compiled kernels are shared safely through one folder."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Prints whether it had to compile, and two results. The arguments choose the kernel's signatures.
PROGRAM = """
import sys
import numpy as np
from dkm.kernels.base.jit import on_compile
from dkm.kernels.sums.costs import count_labels
compiled = []
with on_compile(lambda: compiled.append(True)):
    counts = [count_labels(np.array([2, 0, 2], dtype), 3).tolist() for dtype in sys.argv[1:]]
print(bool(compiled), all(each == [1, 0, 2] for each in counts))
"""
COMPILES, LOADS = ["True", "True"], ["False", "True"]


def start(folder, *dtypes, prefix=(), program=PROGRAM, **variables):
    variables |= {"NUMBA_CACHE_DIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*prefix, sys.executable, "-c", program, *dtypes]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def outcome(process):
    return process.communicate()[0].split()


def test_workers_that_compile_at_once_each_leave_their_code(tmp_path):
    dtypes = "i1", "i2", "i4", "i8"
    workers = [start(tmp_path, dtype) for dtype in dtypes]
    assert [outcome(worker) for worker in workers] == [COMPILES] * 4
    assert outcome(start(tmp_path, *dtypes)) == LOADS


def test_an_unlike_cpu_is_not_handed_this_ones_code(tmp_path):
    assert outcome(start(tmp_path, "i4")) == COMPILES
    assert outcome(start(tmp_path, "i4", NUMBA_CPU_NAME="generic")) == COMPILES
    assert outcome(start(tmp_path, "i4")) == LOADS


def test_a_read_only_folder_is_used_and_left_alone(tmp_path):
    outcome(start(tmp_path, "i4"))
    files = sorted(tmp_path.rglob("*"))
    for path in files:
        path.chmod(0o555)
    # Root would write there all the same.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert outcome(start(tmp_path, "i4", prefix=unprivileged)) == LOADS
    assert outcome(start(tmp_path, "i2", prefix=unprivileged)) == COMPILES
    assert sorted(tmp_path.rglob("*")) == files


CALLER = """
import numpy as np
from dkm.kernels.base.jit import on_compile
from dkm.kernels.base.rows import as_rows, embed
from dkm.kernels.sums.costs import count_labels
{first}
compiled = []
with on_compile(lambda: compiled.append(True)):
    rows = embed(as_rows(np.eye(3, dtype="u1")))
print(bool(compiled), (rows == np.eye(3)).all())
"""


def test_a_kernel_finds_one_that_it_calls_whoever_compiled_that(tmp_path):
    alone = CALLER.format(first="")
    assert outcome(start(tmp_path, program=alone)) == COMPILES
    assert outcome(start(tmp_path, program=alone)) == LOADS
    (callee,) = tmp_path.glob("*/*load_picks*")
    callee.unlink()
    after_another = CALLER.format(first="count_labels(np.zeros(1, int), 1)")
    assert outcome(start(tmp_path, program=after_another)) == COMPILES
    assert outcome(start(tmp_path, program=alone)) == LOADS


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_file_that_was_cut_short_is_replaced(tmp_path, kept):
    outcome(start(tmp_path, "i4"))
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes()[:kept])
    assert outcome(start(tmp_path, "i4")) == COMPILES
    assert outcome(start(tmp_path, "i4")) == LOADS
