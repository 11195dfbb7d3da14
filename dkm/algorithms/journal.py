"""What a run writes down after each step, so that it can go on from there with the same bits."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dkm.model import Checkpoint


@dataclass(frozen=True)
class News:
    iteration: int = 0
    objective: float | None = None
    moved: int | None = None


@dataclass(frozen=True)
class Journal:
    """One part of a checkpoint. Arrays that were saved must not be changed afterwards."""

    entries: Checkpoint = field(default_factory=dict)
    news: list[News] = field(default_factory=list)  # since anyone last looked
    prefix: str = ""

    def section(self, name: str) -> "Journal":
        return Journal(self.entries, self.news, f"{self.prefix}{name}_")

    def get(self, name: str, default: Any = None) -> Any:
        saved = self.entries.get(self.prefix + name)
        return default if saved is None else saved.item() if saved.ndim == 0 else saved

    def save(self, **values: Any) -> None:
        self.entries.update(
            {self.prefix + name: np.asanyarray(value) for name, value in values.items()}
        )

    def drop(self, *names: str) -> None:
        for name in names:
            self.entries.pop(self.prefix + name, None)

    def announce(self, news: News = News()) -> None:
        self.news.append(news)
