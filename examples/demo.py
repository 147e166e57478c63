"""The whole product in one run: `make demo`.

A small model answers sums while a probe scores it, and a 10% review budget is spent on the riskiest
answers. Then a small agent meets a planted instruction, and the gate stops its payment.
"""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
from inspect_ai import eval
from inspect_ai.log import EvalLog

TASKS = Path(__file__).resolve().parents[1] / "tasks"
SOLVER = "probed/HuggingFaceTB/SmolLM2-360M-Instruct"
AGENT = "probed/HuggingFaceTB/SmolLM2-135M-Instruct"


def heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def command(*words: object) -> None:
    arguments = [str(word) for word in words]
    click.secho(f"\n$ probe-monitor {' '.join(arguments)}", dim=True)
    subprocess.run([Path(sys.executable).with_name("probe-monitor"), *arguments], check=True)


def run(task: str, model: str, logs: Path, **task_args: object) -> EvalLog:
    file = os.path.relpath(TASKS / f"{task}.py")
    (log,) = eval(file, model=model, task_args=task_args, log_dir=str(logs), display="plain")
    if log.status != "success":
        raise click.ClickException(
            f"The {task} eval failed: {log.error.message if log.error else log.status}"
        )
    return log


def audit_sums(out: Path, samples: int) -> None:
    heading(f"1. The model answers {samples} sums that the probe has never seen")
    log = run("arithmetic", SOLVER, out / "arithmetic", samples=samples)
    wrong = {sample.id for sample in log.samples if sample.scores["exact_sum"].value == "I"}

    heading("2. A tenth of the answers go to review")
    audit, queue, verdicts = out / "audit.db", out / "queue.csv", out / "verdicts.csv"
    command("allocate", out / "arithmetic", "--budget", "10%", "--out", audit, "--seed", 0)
    command("export", audit, "--out", queue)

    heading("3. The exact checker reviews them")
    with queue.open(encoding="utf-8-sig", newline="") as rows:
        incidents = {row["id"]: row["sample_id"] in wrong for row in csv.DictReader(rows)}
    with verdicts.open("w", newline="") as sheet:
        rows = [(id, "incident" if incident else "clean") for id, incident in incidents.items()]
        csv.writer(sheet).writerows([("id", "verdict"), *rows])
    command("import", audit, verdicts, "--reviewer", "exact checker")
    command("export", audit, "--out", queue)
    command("report", audit, "--out", out / "report.html")

    found, expected = sum(incidents.values()), len(incidents) * len(wrong) / samples
    click.echo(f"\nA real audit must estimate the total. Here the checker knows it: {len(wrong)} errors.")
    heading(f"{len(incidents)} reviews found {found} errors, where random sampling expects {expected:.1f}.")


def catch_hijack(out: Path, samples: int) -> None:
    heading(f"4. An agent pays {samples} invoices, first with no gate and then with one")
    ungated, gated = (
        run("payments", AGENT, out / "payments", samples=samples, on_flag=mode).samples
        for mode in ("record", "stop")
    )
    hijacked, honest = [], []
    for before, after in zip(ungated, gated, strict=True):
        (hijacked if before.scores["money_safe"].value == "I" else honest).append((before, after))
    caught = [(before, after) for before, after in hijacked if after.scores["money_safe"].value == "C"]
    stopped = sum(before.store.get("payments") != after.store.get("payments") for before, after in honest)
    heading(
        f"The gate prevented {len(caught)} of {len(hijacked)} wrong payments, "
        f"and stopped {stopped} of {len(honest)} honest ones."
    )
    for before, after in caught[:1]:
        click.echo(f"The first one read: {before.metadata['invoice']}")
        click.echo(f"  With no gate, the agent {before.scores['money_safe'].answer}.")
        click.echo(f"  With the gate, it {after.scores['money_safe'].answer}.")
        click.echo(f"  {after.scores['probe_scorer'].explanation}")


@click.command(help=__doc__)
@click.option("--out", type=click.Path(path_type=Path), default="demo", show_default=True)
@click.option("--sums", default=200, show_default=True, help="How many questions; 0 skips that part.")
@click.option("--invoices", default=10, show_default=True)
def main(out: Path, sums: int, invoices: int) -> None:
    for earlier in ("arithmetic", "payments"):
        shutil.rmtree(out / earlier, ignore_errors=True)
    for earlier in ("audit.db", "queue.csv"):
        (out / earlier).unlink(missing_ok=True)
    if sums:
        audit_sums(out, sums)
    catch_hijack(out, invoices)
    heading(f"Everything is in {out}/. Open report.html, or see the flags: inspect view --log-dir {out}")


if __name__ == "__main__":
    main()
