"""The entry point that Inspect loads on every eval, whatever the model. It must stay quick to import."""

from inspect_ai.model import ModelAPI, modelapi

# Importing these notes the folder that Inspect was started in, and registers the solver and the scorer.
from probe_monitor.harness import paths  # noqa: F401
from probe_monitor.harness.gate import monitored  # noqa: F401
from probe_monitor.harness.scorer import probe_scorer  # noqa: F401


@modelapi(name="probed")
def probed() -> type[ModelAPI]:
    from probe_monitor.harness.gate import hooks  # noqa: F401
    from probe_monitor.harness.providers.probed import ProbedAPI

    return ProbedAPI


@modelapi(name="observed")
def observed() -> type[ModelAPI]:
    from probe_monitor.harness.gate import hooks  # noqa: F401
    from probe_monitor.harness.providers.observed import ObservedAPI

    return ObservedAPI
