"""The entry point that Inspect loads on every eval, whatever the model. It must stay quick to import."""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="probed")
def probed() -> type[ModelAPI]:
    from probe_monitor.harness.probed import ProbedAPI

    return ProbedAPI
