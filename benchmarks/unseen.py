"""Print the rows of a chat JSONL file that a probe's training held out.

python benchmarks/unseen.py agentdojo.jsonl exports/hijack.onnx > unseen.jsonl
"""

import sys
from pathlib import Path

from probe_monitor.cli.labelled import load_dataset
from probe_monitor.probes.runtime import load_probe
from probe_monitor.training.data.splits import hold_out

if __name__ == "__main__":
    data, probe = sys.argv[1:]
    split = hold_out(load_dataset((data,), None, (), None).examples, load_probe(probe).card.training.seed)
    lines = Path(data).read_bytes().splitlines(keepends=True)
    sys.stdout.buffer.writelines(lines[example.episode.origin.line - 1] for example in split.held_out)
