"""Send a review queue out as a spreadsheet, take the verdicts back, and write the report.

It writes scores.csv, audit.db, queue.csv and report.html in the folder queue_example/.
"""

import csv
import random
import subprocess
import sys
from pathlib import Path

folder = Path("queue_example")
folder.mkdir(exist_ok=True)


def probe_monitor(arguments: str) -> None:
    subprocess.run(
        [Path(sys.executable).with_name("probe-monitor"), *arguments.split()], cwd=folder, check=True
    )


# Any monitor's table of scores will do. Scored Inspect logs also bring their transcripts and heat maps.
rng = random.Random(0)
is_incident = {f"run-{number}": rng.random() < 0.05 for number in range(1000)}
with open(folder / "scores.csv", "w", newline="") as file:
    csv.writer(file).writerows(
        [("id", "score"), *((id_, rng.gauss(2 * bad)) for id_, bad in is_incident.items())]
    )

probe_monitor("allocate scores.csv --budget 10% --seed 0 --out audit.db")
probe_monitor("export audit.db --out queue.csv")

# Reviewers fill in the verdict column with incident, clean or unsure. Here the simulated truth does.
with open(folder / "queue.csv", newline="", encoding="utf-8-sig") as file:
    rows = list(csv.DictReader(file))
with open(folder / "queue.csv", "w", newline="", encoding="utf-8-sig") as file:
    sheet = csv.DictWriter(file, list(rows[0]))
    sheet.writeheader()
    sheet.writerows(row | {"verdict": "incident" if is_incident[row["id"]] else "clean"} for row in rows)

probe_monitor("import audit.db queue.csv --reviewer simulation")
probe_monitor("report audit.db --out report.html")
