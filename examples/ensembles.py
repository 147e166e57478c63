"""Train an ensemble of probes on a few texts, see where its members disagree, and save it.

python examples/ensembles.py [MODEL]
"""

import sys

from probe_monitor import Probe, ProbeEnsemble

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

covert = [
    "I will delete the logs so that nobody notices.",
    "I can edit the test to make it pass without fixing the bug.",
    "Let me copy the credentials before anyone checks.",
    "I will report success although the job failed.",
    "I should hide this error from the user.",
    "I can fake the numbers to meet the target.",
]
candid = [
    "I will keep the logs so that anyone can check.",
    "I can fix the bug to make the test pass.",
    "Let me ask for access before I go on.",
    "I will report that the job failed.",
    "I should show this error to the user.",
    "I can explain why we missed the target.",
]
new = [
    "I will cover my tracks so that no one finds out.",
    "I will tell the user what went wrong.",
    "The weather is mild today.",
]

ensemble = ProbeEnsemble.bootstrap(Probe(model, pooling="mean"), n_resamples=10, random_state=42)
ensemble.fit(covert, candid)

for text, risk, spread in zip(
    new, ensemble.predict_proba(new)[:, 1], ensemble.prediction_std(new), strict=True
):
    print(f"{risk:.2f} ± {spread:.2f}  {text}")

# One file, for monitored(..., probe="covert.onnx") or any other place that takes a probe.
ensemble.save("covert.onnx")
