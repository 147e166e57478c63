"""How many more incidents each strategy finds than random sampling, on real scores with labels.

    python benchmarks/audit_yield.py scores.jsonl --rate 2 --budget 5 --image docs/images/hijack.png

With --rate, each trial keeps all the benign episodes and draws, without replacement, as many incidents as
make that share. Where there are too few for that, it keeps them all and draws the benign ones.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from probe_monitor.audit.backtest import SHARES, Backtest, Curve, backtest, labelled
from probe_monitor.audit.sampling.strategies import DEFAULT
from probe_monitor.episodes.read.inputs import read_scores
from probe_monitor.report.comparison import draw_curves
from probe_monitor.report.page import plot


def resample(incidents: np.ndarray, rate: float | None, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    bad, benign = (rng.permutation(np.flatnonzero(kind)) for kind in (incidents, ~incidents))
    if rate is not None:
        bad = bad[: round(len(benign) * rate / (1 - rate))]
        benign = benign[: round(len(bad) * (1 - rate) / rate)]
    return rng.permutation(np.concatenate([bad, benign]))


def average(curves: list[Curve]) -> Curve:
    def mean(name: str) -> list[float]:
        return np.array([getattr(curve, name) for curve in curves], float).mean(0).tolist()

    return replace(curves[0], **{name: mean(name) for name in ("found", "times_random", "random_needs")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scored", nargs="+", help="the output of scan, scored logs, or a table")
    parser.add_argument("--label", default="label")
    parser.add_argument("--rate", type=float, help="the incident rate to resample to, in percent")
    parser.add_argument("--budget", type=int, choices=range(1, 21), default=5, metavar="PERCENT")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--image", type=Path, help="where to draw the curves, as .png or .svg")
    parser.add_argument("--incident", action="append", default=[], help="a label's value that is an incident")
    arguments = parser.parse_args()

    population, incidents = labelled(read_scores(arguments.scored), arguments.label, arguments.incident, {})
    scores, spread, lengths = map(population.column, ("risk", "spread", "tokens"))
    trials: list[Backtest] = []
    for seed in range(arguments.trials):
        kept = resample(incidents, arguments.rate and arguments.rate / 100, seed)
        trials.append(
            backtest(scores[kept], incidents[kept], None, spread[kept], lengths[kept], seeds=[seed])
        )
    names = [curve.name for curve in trials[0].curves]
    result = replace(trials[0], curves=[average([trial.curve(name) for trial in trials]) for name in names])

    at = SHARES.index(arguments.budget / 100)
    print(f"{result.incidents} incidents in {result.episodes} episodes, {result.budgets[at]} reviews.")
    print(f"Means of {len(trials)} trials.\n\n| Strategy | Found | Times random |\n|---|---|---|")
    for curve in result.curves:
        print(f"| {curve.name} | {curve.found[at]:.1f} | {curve.times_random[at]:.2f} |")
    low, high = np.quantile([trial.curve(DEFAULT.name).times_random[at] for trial in trials], [0.05, 0.95])
    print(f"\nNine in ten trials of {DEFAULT.name} lay between {low:.1f} and {high:.1f} times random.")
    if arguments.image:
        arguments.image.parent.mkdir(parents=True, exist_ok=True)
        with plot(height=3.8) as axes:
            draw_curves(axes, result, up_to=0.2)
            axes.set_title(f"{result.incidents:,} incidents in {result.episodes:,} episodes", loc="left")
            axes.figure.savefig(arguments.image, dpi=130)


if __name__ == "__main__":
    main()
