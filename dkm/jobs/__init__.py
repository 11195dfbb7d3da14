"""Jobs join the engine to a stored result, its checkpoints and its lock.

This module loads no heavy library, so that `dkm --help` is instant.
"""

from dataclasses import dataclass, field
from typing import TypeGuard

from dkm.monitor import Monitor as Monitor
from dkm.runtime.cluster_spec import ClusterSpec
from dkm.settings import SEEDINGS, RunOptions, Settings

CENTERS_SUFFIXES = (".npy", ".csv", ".tsv", ".txt")
COMPILING = "Compiling kernels for this CPU, which takes up to a minute. Later runs reuse them."


@dataclass(frozen=True)
class Job:
    input: str | tuple[str, ...]
    output: str
    ks: tuple[int, ...] = ()  # one value for a fit, several for a sweep
    settings: Settings = field(default_factory=Settings)
    options: RunOptions = field(default_factory=RunOptions)
    cluster: ClusterSpec | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.input if isinstance(self.input, tuple) else (self.input,)


def names_a_file(init: object) -> TypeGuard[str]:
    return isinstance(init, str) and init not in SEEDINGS
