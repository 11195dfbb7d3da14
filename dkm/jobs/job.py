"""What the user asked for."""

from dataclasses import dataclass, field

from dkm.settings import RunOptions, Settings


@dataclass(frozen=True)
class Job:
    input: str
    output: str
    ks: tuple[int, ...] = ()  # one value for a fit, several for a sweep, none otherwise
    settings: Settings = field(default_factory=Settings)
    options: RunOptions = field(default_factory=RunOptions)
