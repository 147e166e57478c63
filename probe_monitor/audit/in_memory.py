"""An audit in memory, from Python."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from probe_monitor.audit.sampling.plan import AuditPlan, Ranker, first_plan, make_design
from probe_monitor.audit.sampling.strategies import DEFAULT, LEARN, Strategy
from probe_monitor.episodes.episode import Episode, Turn
from probe_monitor.errors import ProbeMonitorError


def allocate(
    scores: ArrayLike | None,
    budget: float | str,
    costs: ArrayLike | None = None,
    seed: int | None = None,
    *,
    strategy: str | Strategy | None = None,
    spread: ArrayLike | None = None,
    transcripts: Sequence[Episode | str] | None = None,
) -> AuditPlan:
    """Choose which episodes to review.

    Args:
        scores: Each episode's risk, on any scale where higher is riskier. None or NaN is unscored: the
            episode ranks last, and can still be drawn at random. With `transcripts`, it may be None.
        budget: A count of reviews, or cost units when `costs` is given. `"5%"` is that share of what it would
            cost to review everything.
        costs: What each episode's review costs.
        seed: Fixes the random lane. By default one is drawn, and kept as `plan.seed`.
        strategy: `learn`, `top-plus-random`, `top`, `top-per-cost`, `disagreement`, `random`, or a
            `Strategy`. The default is `learn` with `transcripts`, and otherwise `top-plus-random`.
        spread: Each episode's ensemble disagreement, for the `disagreement` strategy.
        transcripts: Each episode, from `read_episodes`, or its text. `plan.learn` learns from their words.
    """
    risks = np.full(len(transcripts or ()), np.nan) if scores is None else scores
    design = make_design(risks, costs, seed, strategy or (DEFAULT if transcripts is None else LEARN), spread)
    if not design.strategy.learns:
        return first_plan(design, budget, counted=costs is None)
    size = len(design.prices)
    if transcripts is None or len(transcripts) != size:
        raise ProbeMonitorError(f"`learn` needs `transcripts`, with one for each of the {size} episodes.")
    episodes = (
        Episode("", turns=[Turn.of_text(each)]) if isinstance(each, str) else each for each in transcripts
    )
    ranker = _word_ranker(episodes, [] if scores is None else [design.candidates.scores])
    plan = first_plan(design, budget, costs is None, ranker)
    return plan.learn({}) if scores is None else plan


def _word_ranker(episodes: Iterable[Episode], scores: Sequence[ArrayLike]) -> Ranker:
    # These import scikit-learn, which is slow.
    from probe_monitor.audit.learning.features import pool_features
    from probe_monitor.audit.learning.learner import rank
    from probe_monitor.audit.learning.records import episode_record

    return partial(rank, pool_features([episode_record(episode) for episode in episodes], scores))
