"""Self-contained HTML pages: templates, and plots as inline SVG."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from probe_monitor.files.atomic import replacing
from probe_monitor.files.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, MUTED, RULE = "#1c2530", "#5f6b7a", "#e2e6eb"
ACCENT, ALERT, GREY = "#1f5fa8", "#c2410c", "#8a94a1"
SERIES = (ACCENT, ALERT, "#0f8a6c", "#8250b5", "#b58a00", "#c2458f")
"""The colours of `templates/base.css`, for plots."""

_PLOT_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "probe-monitor",
    "text.parse_math": False,
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(SERIES)})".replace("#", ""),
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "lines.linewidth": 2,
    "legend.frameon": False,
}


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("probe_monitor.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, percent=percent, printable=printable)
    return templates


def number(value: float | None, decimals: int = 0) -> str:
    """`1,234.5`, or a dash for no value."""
    return "\u2013" if value is None else f"{value:,.{decimals}f}"


def percent(value: float | None, decimals: int = 0) -> str:
    """`12%` for 0.12, or a dash for no value."""
    return "\u2013" if value is None else f"{value:.{decimals}%}"


def render(template: str, /, **context: Any) -> str:
    """Fill a template of `templates/`. All text is escaped."""
    return _templates().get_template(template).render(context)


def write_page(path: str | Path, html: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="replace")


@contextmanager
def plot(width: float = 8.4, height: float = 3.6) -> Iterator["Axes"]:
    """Axes in the pages' style, sized in inches. Draw, and call `svg`, inside the block."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_PLOT_STYLE):
        yield Figure(figsize=(width, height), layout="constrained").subplots()


def svg(axes: "Axes") -> Markup:
    """The figure that holds `axes`, to put in a page."""
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    drawing = text.getvalue()
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", drawing[drawing.index("<svg") :], count=2))
