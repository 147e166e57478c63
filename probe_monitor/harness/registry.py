"""The entry point that Inspect loads on every eval, whatever the model. It must stay quick to import."""

from inspect_ai.model import ModelAPI, modelapi

from probe_monitor.harness import monitored, scorer  # noqa: F401 (importing them registers them)


@modelapi(name="probed")
def probed() -> type[ModelAPI]:
    from probe_monitor.harness.probed import ProbedAPI

    return ProbedAPI


@modelapi(name="observed")
def observed() -> type[ModelAPI]:
    from probe_monitor.harness.observed import ObservedAPI

    return ObservedAPI
