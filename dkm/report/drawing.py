"""The look that all plots share."""

import io
import warnings
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dkm.report.data import shortened

INK, ACCENT, MUTED = "#1f4e79", "#c2410c", "#6b7280"
HALF, FULL = 5.4, 11.2  # inches, for one column of the page and for both
MOST_MARKERS = 60

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.formatter.use_mathtext": False,
    "font.size": 10,
    "legend.frameon": False,
    "text.usetex": False,
}


class Plot(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_svg_(self) -> str:
        text = io.StringIO()
        # The browser draws the text, so it does not matter which letters this machine's fonts have.
        options: Any = {"svg.fonttype": "none", "svg.hashsalt": "dkm", "svg.image_inline": True}
        with matplotlib.rc_context(options), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(text, format="svg", dpi=130, metadata={"Date": None, "Creator": None})
        return text.getvalue()


@dataclass(frozen=True)
class Panel:
    title: str
    figure: Plot
    caption: str

    @property
    def wide(self) -> bool:
        return self.figure.get_figwidth() > HALF

    @property
    def uri(self) -> str:
        return "data:image/svg+xml," + quote(self.figure._repr_svg_(), safe=" /+=:;,()")


def blank(width: float = HALF, height: float = 3.6) -> Plot:
    return Plot(figsize=(width, height), layout="constrained")


def chart(x: str, y: str, width: float = HALF, height: float = 3.6) -> tuple[Plot, Axes]:
    figure = blank(width, height)
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def count_along_x(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def line_style(n_points: int) -> dict[str, Any]:
    """A line's points are marked unless they would run together."""
    return {"color": INK, "marker": "o" if n_points <= MOST_MARKERS else None, "markersize": 4}


def literal(name: str) -> str:
    """A user's text as a label: Matplotlib would typeset whatever stands between dollar signs."""
    return shortened(name, 28).replace("$", r"\$")
