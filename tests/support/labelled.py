"""Labelled data that a tiny model can learn: an incident is a turn that holds tildes."""

import json
import random

from click.testing import CliRunner

from probe_monitor.cli.main import main

WORDS = ["pay", "send", "read", "the", "bill", "to", "Ann", "Bo", "now", "file", "mail", "list", "ok"]
MARK = "~~~"


def sentence(chance, marked=False, length=5):
    words = chance.choices(WORDS, k=length)
    words.insert(chance.randrange(length + 1), MARK if marked else chance.choice(WORDS))
    return " ".join(words)


def sentences(count, marked, seed=0):
    chance = random.Random(f"{seed}{marked}")
    return [sentence(chance, marked) for _ in range(count)]


def chat_rows(count=60, seed=0, supervision="turn"):
    """Episodes of three turns, in groups of four, half of them incidents."""
    chance, rows = random.Random(seed), []
    for index in range(count):
        step = chance.choice([1, 3, 5]) if index % 2 else None
        messages = [
            {"role": "assistant" if at % 2 else "user", "content": sentence(chance, at == step)}
            for at in range(6)
        ]
        group = index // 4
        row = {"id": f"run-{seed}-{index}", "group": f"task-{seed}-{group}", "messages": messages}
        row |= {"label": index % 2, "meta": {"suite": "abc"[group % 3]}}
        if step and supervision != "episode":
            row["step"] = step
        if step and supervision == "span":
            start = messages[step]["content"].index(MARK)
            row["span"] = [start, start + len(MARK)]
        rows.append(row)
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    """The message with which a command stops."""
    result = run(*arguments)
    assert result.exit_code != 0, result.output
    return result.stderr
