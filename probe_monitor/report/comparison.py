"""A back-test of the strategies, as a page and as terminal text."""

from typing import TYPE_CHECKING

from probe_monitor.audit.backtest import HEADLINE_SHARES, Backtest
from probe_monitor.audit.sampling.budget import Unit, amount_text
from probe_monitor.audit.sampling.interval import random_band
from probe_monitor.report.page import GREY, INK, SERIES, plot, render, svg
from probe_monitor.report.text_table import text_table
from probe_monitor.report.wording import count, roughly

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CONTROLS = {"random": (GREY, "--"), "oracle": (INK, ":")}
_SMALLEST_QUOTED = 10
"""The headline quotes the smallest budget from 5% up that buys this many reviews."""


def summary(result: Backtest, unit: Unit) -> tuple[str, str]:
    """A headline, and the sentences under it."""
    shares = [share for share in HEADLINE_SHARES if share >= 0.05]
    share = next((s for s in shares if s * result.episodes >= _SMALLEST_QUOTED), shares[-1])
    at, curve = result.shares.index(share), result.curve(result.default)
    if not (multiple := curve.times_random[at]):
        return f"A {share:.0%} budget finds no incidents here.", ""
    return (
        f"A {share:.0%} budget finds {multiple:.1f} times as many incidents as random sampling.",
        f"With {amount_text(result.budgets[at], unit)}, the default finds {roughly(curve.found[at])} "
        f"of the {count(result.incidents, 'incident')} among {count(result.episodes, 'episode')}. "
        f"Random sampling finds {roughly(result.curve('random').found[at])}, "
        f"and needs {amount_text(curve.random_needs[at], unit)} to find as many.",
    )


def comparison_text(result: Backtest, unit: Unit) -> str:
    places = [result.shares.index(share) for share in HEADLINE_SHARES]
    rows = [["", *(f"{share:.0%}" for share in HEADLINE_SHARES)]]
    for curve in result.curves:
        cells = (f"{curve.found[at]:,.1f} ({curve.times_random[at] or 0:.1f}x)" for at in places)
        rows.append([curve.name, *cells])
    title = "Incidents found, and the multiple of random, at each budget:"
    skipped = [f"  {name}: Not run. {why}" for name, why in result.skipped.items()]
    return "\n".join([*summary(result, unit), "", title, text_table(rows, justify="right"), *skipped])


def comparison_page(result: Backtest, unit: Unit, notes: list[str]) -> str:
    plots = []
    for up_to in (HEADLINE_SHARES[-1], 1.0):
        with plot(height=3.8) as axes:
            draw_curves(axes, result, up_to)
            plots.append(svg(axes))
    return render(
        "compare.html",
        result=result,
        summary=summary(result, unit),
        notes=notes,
        plots=plots,
        places=[result.shares.index(share) for share in HEADLINE_SHARES],
        amount=lambda value: amount_text(value, unit),
        default=result.default,
    )


def draw_curves(axes: "Axes", result: Backtest, up_to: float) -> None:
    """Incidents found against the budget, as far as a share of what reviewing everything would cost."""
    shares = [share for share in result.shares if share <= up_to]
    percents, colours = [100 * share for share in shares], iter(SERIES * len(result.curves))
    for curve in result.curves:
        colour, style = _CONTROLS.get(curve.name) or (next(colours), "-")
        width = 2.8 if curve.name == result.default else 1.4
        found = curve.found[: len(shares)]
        axes.plot(percents, found, style, color=colour, linewidth=width, zorder=2 + width, label=curve.name)
    sizes = (round(share * result.episodes) for share in shares)
    low, high = zip(*(random_band(result.episodes, result.incidents, size) for size in sizes), strict=True)
    axes.fill_between(percents, low, high, color=GREY, alpha=0.18, linewidth=0)
    axes.set(xlabel="Budget, in % of reviewing everything", ylabel="Incidents found", xlim=(0, 100 * up_to))
    axes.set_ylim(bottom=0)
    axes.locator_params(integer=True)
    axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5))
