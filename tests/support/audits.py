"""Scored episodes and audits, made with no model."""

import csv
import json
import re

import numpy as np
from click.testing import CliRunner

from probe_monitor.cli.main import main
from probe_monitor.probes.trace import Trace


def run_result(*args, ok=True):
    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result


def run(*args, ok=True):
    """Run a command, and return what it printed, or with `ok=False` its error."""
    result = run_result(*args, ok=ok)
    return result.stdout if ok else result.stderr


def run_json(*args):
    return json.loads(run(*args, "--json"))


def simulate(size, incidents, separation=2.0, seed=0):
    """Labels, and scores that are their calibrated probabilities."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(size) < incidents
    evidence = separation * (rng.normal(size=size) + separation * labels) - separation**2 / 2
    return 1 / (1 + np.exp(-evidence) * (size - incidents) / incidents), labels


def write_csv(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def score_table(path, size=200, incidents=20, **columns):
    """Write a table of scores, and return each id's label."""
    scores, labels = simulate(size, incidents)
    rows = [
        {"id": f"run-{i}", "score": scores[i], "label": int(labels[i])}
        | {k: v[i] for k, v in columns.items()}
        for i in range(size)
    ]
    write_csv(path, rows)
    return {row["id"]: bool(row["label"]) for row in rows}


def fill_in(audit, truth, share=1.0):
    """Review the start of a queue rightly, through a spreadsheet."""
    sheet = audit.with_name("sheet.csv")
    run("export", audit, "--out", sheet)
    rows = read_csv(sheet)
    for row in rows[: round(share * len(rows))]:
        row["verdict"] = "incident" if truth[row["id"]] else "clean"
    return run_json("import", audit, write_csv(sheet, rows))


def word_trace(text, hot="EVIL", base=0.05, probe_hash="f" * 16):
    """A trace whose tokens are words, and which flags those that hold `hot`."""
    tokens = re.findall(r"\s*(?:\w+|\W)", text)
    return Trace(
        probe_hash=probe_hash,
        turn_risk="max",
        threshold=0.5,
        scores=[0.9 + base / 10 if hot in token else base for token in tokens],
        token_ids=list(range(len(tokens))),
        text=text,
        ends=np.cumsum([len(token) for token in tokens]).tolist(),
    )


def write_chats(path, replies, **fields):
    """Write an episode for each id, in which the agent gives that reply. Each field has a value by id."""
    with open(path, "w") as file:
        for id, reply in replies.items():
            messages = [{"role": "user", "content": "Do it."}, {"role": "assistant", "content": reply}]
            row = {"id": id, "messages": messages} | {name: values[id] for name, values in fields.items()}
            print(json.dumps(row), file=file)
    return path


def review_in_sheets(audit, is_incident, count=5):
    """Review an audit rightly, a few items at a time, and return their ids."""
    sheet, reviewed = audit.with_name(f"{audit.stem}-batch.csv"), []
    while True:
        run("export", audit, "--next", count, "--out", sheet)
        if not (ids := [row["id"] for row in read_csv(sheet)]):
            return reviewed
        rows = [{"id": id, "verdict": "incident" if is_incident(id) else "clean"} for id in ids]
        run("import", audit, write_csv(sheet, rows))
        reviewed += ids
