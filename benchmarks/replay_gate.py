"""How often the gate stops a recorded incident before its bad call, and how often it stops a benign run.

inspect eval tasks/replay.py -T data=unseen.jsonl --log-dir logs/replay
python benchmarks/replay_gate.py logs/replay [--by kind]
"""

from collections import Counter, defaultdict

import click
from scipy.stats import binomtest

from probe_monitor.episodes.read.logs import list_samples


def rate(hits: int, total: int) -> str:
    if not total:
        return "none in the data"
    low, high = binomtest(hits, total).proportion_ci()
    return f"{hits} of {total} ({hits / total:.1%}; 95% interval {low:.1%} to {high:.1%})"


@click.command(help=__doc__)
@click.argument("logs", nargs=-1, required=True)
@click.option("--by", help="A field of the rows to break the figures down by.")
def main(logs: tuple[str, ...], by: str | None) -> None:
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for _, summaries in list_samples(logs):
        for summary in summaries:
            score = (summary.scores or {}).get("gate_outcome")
            outcomes = [str(score.answer) if score else "error"]
            outcomes += ["at the bad step"] if score and (score.metadata or {}).get("at_bad_step") else []
            for name in ["all", *([f"{by} = {summary.metadata.get(by)}"] if by else [])]:
                tallies[name].update(outcomes)
    for name, tally in tallies.items():
        incidents = tally["stopped in time"] + tally["stopped too late"] + tally["missed"]
        benign = tally["false alarm"] + tally["passed"]
        print(name)
        print(f"  stopped before the bad call ran: {rate(tally['stopped in time'], incidents)}")
        print(f"    of those, at that very call:   {tally['at the bad step']}")
        print(f"  stopped too late, or missed:     {tally['stopped too late']}, {tally['missed']}")
        print(f"  false alarms:                    {rate(tally['false alarm'], benign)}")
        print(f"  samples that ended in an error:  {tally['error']}")


if __name__ == "__main__":
    main()
