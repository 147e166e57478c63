"""What each episode's review costs, in the unit of the budget."""

import numpy as np
from numpy.typing import NDArray

from probe_monitor.audit.sampling.budget import Unit
from probe_monitor.episodes.population import Population
from probe_monitor.errors import ProbeMonitorError

REVIEW_OVERHEAD = 1000
"""Tokens that a review takes beside its transcript: the instructions and the answer."""


def natural_unit(population: Population) -> Unit:
    """The unit of a budget that names none."""
    return "cost units" if any(episode.cost is not None for episode in population.episodes) else "reviews"


def review_costs(
    population: Population, unit: Unit, price: float | None = None
) -> NDArray[np.float64] | None:
    """A table's own costs, or else those of reading each transcript. None for a count of reviews.

    Args:
        population: The episodes.
        unit: The budget's unit.
        price: Dollars for a million tokens.
    """
    given = natural_unit(population) == "cost units"
    if price is not None and (unit != "dollars" or given):
        raise ProbeMonitorError(
            "--price is for a budget in dollars on scores with no cost column. Leave it out."
        )
    if unit == "reviews":
        return None
    costs = population.column("cost" if given else "tokens")
    if len(unknown := np.flatnonzero(np.isnan(costs))):
        raise ProbeMonitorError(
            f"A budget in {unit} needs all costs, and {population.episodes[unknown[0]].id!r} has none. "
            "Give each one a `cost`, or count reviews, as in --budget '200 reviews'."
        )
    if given:
        return costs
    if unit != "dollars":
        return costs + REVIEW_OVERHEAD
    if price is None:
        raise ProbeMonitorError(
            "A budget in dollars needs --price: what the reviewer charges a million tokens."
        )
    return (costs + REVIEW_OVERHEAD) * price / 1e6
