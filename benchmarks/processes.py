"""Running each side of a benchmark in a process of its own, and printing what it cost."""

import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import click

HERE, BIN = Path(__file__).resolve().parent, Path(sys.executable).parent
MODEL, PROBE = "HuggingFaceTB/SmolLM2-135M-Instruct", str(HERE.parent / "exports/hijack.onnx")
BASELINE = "665f618"


@dataclass(frozen=True)
class Cost:
    seconds: float
    gibibytes: float
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gibibytes:.2f} GiB"


@dataclass(frozen=True)
class Version:
    """One version of probe-monitor."""

    packages: Path = HERE.parent
    scripts: Path = BIN
    environment: dict[str, str] = field(default_factory=dict)

    def capped(self, instruction_set: str) -> "Version":
        """As on a CPU on which oneDNN has no more than this instruction set."""
        return replace(self, environment={"ONEDNN_MAX_CPU_ISA": instruction_set})

    def command(self, program: str, *arguments: object) -> Cost:
        """A whole process, with empty caches. This one stays small: a child's peak starts at its size."""
        words = [shutil.which(program, path=self.scripts) or BIN / program, *map(str, arguments)]
        with TemporaryDirectory() as cache:
            path = os.pathsep.join(filter(None, [str(self.packages), os.environ.get("PYTHONPATH")]))
            private = {"PROBE_MONITOR_CACHE": cache, "LMPROBE_CACHE_DIR": cache, "INSPECT_DISPLAY": "none"}
            environment = os.environ | private | {"PYTHONPATH": path} | self.environment
            printed, errors = Path(cache, "printed"), Path(cache, "errors")
            with printed.open("w") as stdout, errors.open("w") as stderr:
                began = time.perf_counter()
                child = subprocess.Popen(words, cwd=HERE, env=environment, stdout=stdout, stderr=stderr)
                _, status, usage = os.wait4(child.pid, 0)
                seconds = time.perf_counter() - began
            if status:
                raise click.ClickException(f"{words} failed:\n{errors.read_text()[-3000:]}")
            unit = 2**30 if sys.platform == "darwin" else 2**20
            return Cost(seconds, usage.ru_maxrss / unit, printed.read_text().strip())

    def side(self, name: str, *arguments: object) -> Cost:
        """A program in `sides.py`, which times its own work and prints that last."""
        cost = self.command("python", "sides.py", name, *arguments)
        *printed, seconds = cost.printed.splitlines()
        return Cost(float(seconds), cost.gibibytes, "\n".join(printed))


OURS = Version()


@dataclass(eq=False)
class Bench:
    """What the rows of one run share."""

    folder: Path
    runs: tuple[Path, ...]
    scale: float
    memory_runs: int

    def size(self, usual: int, least: int = 1) -> int:
        return max(round(usual * self.scale), least)

    def scratch(self) -> Path:
        return Path(mkdtemp(dir=self.folder))

    def some_runs(self, count: int, source: Path | None = None) -> Path:
        if not self.runs:
            raise click.UsageError("This row needs agent transcripts in chat JSONL. Give them with --runs.")
        lines = (source or self.runs[0]).read_text().splitlines()
        chosen = self.scratch() / "runs.jsonl"
        chosen.write_text("\n".join(random.Random(0).sample(lines, min(count, len(lines)))))
        return chosen

    @cached_property
    def checkout(self) -> Path:
        """The baseline's files, from git."""
        archive, folder = self.folder / "baseline.zip", self.scratch()
        subprocess.run(["git", "archive", "--output", archive, BASELINE], cwd=HERE.parent, check=True)
        shutil.unpack_archive(archive, folder)
        return folder

    @cached_property
    def baseline(self) -> Version:
        """It is installed, so that Inspect finds its entry point and not this version's."""
        target = self.scratch()
        OURS.command("pip", "install", "--no-deps", "--target", target, self.checkout)
        return Version(target, target / "bin")

    @property
    def shared_probe(self) -> Path:
        """The baseline's hijack probe, which both versions can open."""
        return self.checkout / "exports/hijack.onnx"


def header() -> None:
    cells("Work", "Compared with", "Theirs", "Ours", "Speed-up", "Over the floor", "Check")
    cells(*["---"] * 7)


def cells(*values: object) -> None:
    click.echo(f"| {' | '.join(map(str, [*values, *[''] * (7 - len(values))]))} |")


def row(work: str, peer: str, theirs: Cost, ours: Cost, floor: float | None = None, note: str = "") -> None:
    distance = f"{ours.seconds / floor:.1f} x {floor:.1f} s" if floor else ""
    cells(work, peer, theirs, ours, f"{theirs.seconds / ours.seconds:.2f}", distance, note)
