"""The entry point that Inspect loads on every eval, whatever the model. It must stay quick to import."""

from inspect_ai.model import ModelAPI, modelapi

# Importing these registers the solver and the scorer, and notes the folder that Inspect was started in.
from probe_monitor.harness import monitored, paths, scorer  # noqa: F401


@modelapi(name="probed")
def probed() -> type[ModelAPI]:
    from probe_monitor.harness import hooks  # noqa: F401
    from probe_monitor.harness.probed import ProbedAPI

    return ProbedAPI


@modelapi(name="observed")
def observed() -> type[ModelAPI]:
    from probe_monitor.harness import hooks  # noqa: F401
    from probe_monitor.harness.observed import ObservedAPI

    return ObservedAPI
