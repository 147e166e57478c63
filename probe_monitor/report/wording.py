"""An audit's plan and findings in plain words, for the page and the terminal alike."""

import shlex
from textwrap import indent

from probe_monitor.audit.findings import Findings
from probe_monitor.audit.forecast import Outlook
from probe_monitor.audit.queue.allocation import Saved
from probe_monitor.audit.sampling.budget import Unit, amount_text
from probe_monitor.audit.sampling.strategies import LEARN, STRATEGIES
from probe_monitor.report.text_table import text_table

ASSUMPTION = (
    "The bounds assume that the verdicts are correct. Unsure and failed reviews count as incidents for the "
    "upper bound, and as unconfirmed for the lower."
)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def roughly(value: float) -> str:
    """`3.9`, `41` or `1,200`."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def share_of(part: float, whole: float, unit: Unit) -> str:
    """`150 of 200 reviews`."""
    return f"{amount_text(part, unit).split()[0]} of {amount_text(whole, unit)}"


def transcript_notes(saved: Saved) -> list[str]:
    """What `allocate` says of the transcripts that it could not find, or has found at last."""
    notes = []
    if saved.mended:
        notes.append(f"{saved.mended:,} items that had no transcript now have one.")
    if saved.without_transcript:
        notes.append(f"{saved.without_transcript:,} items have no transcript, so reviewers see only an id.")
    if files := saved.missing_files:
        more = f" and {len(files) - 5:,} more" if len(files) > 5 else ""
        notes.append(
            f"Missing: {', '.join(files[:5])}{more}. Put what is missing back, or scan it where it is now, "
            "and run this command again."
        )
    return notes


def _selection_lines(o: Outlook) -> list[str]:
    how = "by the learner, which chooses again as verdicts arrive," if o.learns else "by rank"
    judged = o.selected - o.ranked_lane - o.random_lane
    known = f"{judged:,} already judged, " if judged else ""
    lines = [
        f"Selected {o.selected:,} of {count(o.episodes, 'episode')}: {known}{o.ranked_lane:,} {how} "
        f"and {o.random_lane:,} at random (seed {o.seed}).",
        f"That spends {share_of(o.cost, o.budget, o.unit)}.",
    ]
    if o.added < o.selected:
        lines.append(f"The audit already held {o.selected - o.added:,} of them, and {o.added:,} are new.")
    if o.reviewed_live:
        lines.append(f"{o.reviewed_live:,} have a verdict from live review, and cost nothing more.")
    if o.known:
        lines.append(f"{o.known:,} have a known verdict, and cost nothing.")
    return lines


def _score_lines(o: Outlook) -> list[str]:
    if not o.scores:
        return ["There are no scores, so there is no forecast of what will be found."]
    sources = ", ".join(f"{name} ({count(scored, 'episode')})" for name, scored in o.scores.items())
    if o.learns:
        lines = [f"The scores come from {sources}. The verdicts decide how far each source is trusted."]
    else:
        lines = [f"The scores come from {sources}, on one scale where higher is riskier."]
    if o.unscored:
        fate = "The learner goes by their transcripts" if o.learns else "They rank last"
        lines.append(f"{o.unscored:,} of the episodes are unscored. {fate}, and they can be drawn at random.")
    if o.expected_found is None or o.random_expected is None:
        return [*lines, "The scores are not one set of probabilities, so they give no forecast."]
    order = " from their order alone" if o.learns else ""
    return [
        *lines,
        f"If the scores are calibrated, expect about {roughly(o.expected_found)} incidents{order}, "
        f"against {roughly(o.random_expected)} from random sampling.",
    ]


def _next_steps(written: str | None, learns: bool) -> str:
    if not written:
        return "Nothing was written."
    path = shlex.quote(written)
    if not learns:
        return f"Wrote {written}. Next: probe-monitor review {path}"
    return (
        f"Wrote {written}, and {written}.pool, which holds all the transcripts and which the learner needs.\n"
        f"Next: probe-monitor review {path}\n"
        f"Or in a spreadsheet: probe-monitor export {path} --next 10 --out batch.csv"
    )


def allocation_text(o: Outlook, notes: list[str], written: str | None) -> str:
    lines = [*_selection_lines(o), *_score_lines(o)]
    lines.append(f"The tightest bound that this can put on missed incidents is {o.tightest_bound:,}.")
    if o.budget_for_bound is None:
        lines.append("--bound N says what budget a bound of N needs.")
    else:
        lines.append(
            f"A bound of {o.wanted_bound:,} needs at least {amount_text(o.budget_for_bound, o.unit)}."
        )
    return "\n".join([*lines, *notes, _next_steps(written, o.learns)])


def headline(f: Findings) -> str:
    episodes, reviews = count(f.episodes, "episode"), f.reviewed - f.known
    found = count(f.newly_found, "incident") if f.newly_found else "no incidents"
    own = f"{count(reviews, 'review')} found {found} among {episodes}."
    if not reviews:
        own = f"{f.queued - f.known:,} of {episodes} are queued, and none is reviewed yet."
    if not f.known:
        return own
    return f"{own} {count(f.known_incidents, 'incident')} came with {count(f.known, 'known verdict')}."


def learns(f: Findings) -> bool:
    return f.strategy == LEARN.name


def how_chosen(f: Findings) -> str:
    if not learns(f):
        strategy = STRATEGIES.get(f.strategy)
        return f"{strategy.description if strategy else f.strategy}, with seed {f.seed}."
    start = "the scores" if f.scored else "the transcripts, with no scores"
    known = " and the known verdicts" if f.known else ""
    return (
        f"The ranked lane started from {start}{known}. While the audit had its pool of episodes, verdicts "
        "could replace any item there that no reviewer had seen. "
        f"The random lane was drawn with seed {f.seed}."
    )


def lane_name(lane: str) -> str:
    return "Known before" if lane == "known" else f"{lane.capitalize()} lane"


def is_best_case(f: Findings) -> bool:
    """The estimate is that nothing was missed, so the multiple of random is the highest that it could be."""
    return f.missed == 0 and f.missed_high > 0


def times_random_range(f: Findings) -> tuple[float, float]:
    """The multiple of random at each end of the interval on those missed."""
    return f.newly_found / f.random_expected_high, f.newly_found / f.random_expected_low


def against_random(f: Findings) -> str:
    if not f.newly_found:
        return ""
    start = "For the same cost, random sampling would expect to find"
    span = f"{roughly(f.random_expected_low)} to {roughly(f.random_expected_high)}"
    if f.random_expected is None or f.times_random is None:
        return f"{start} {span}."
    if is_best_case(f):
        return f"{start} {span}, so this is up to {f.times_random:.1f} times as many."
    least, most = times_random_range(f)
    return (
        f"{start} about {roughly(f.random_expected)}, so this is about {f.times_random:.1f} times as many "
        f"(anywhere from {least:.1f} to {most:.1f})."
    )


def still_missed(f: Findings) -> str:
    if not f.missed_high:
        return "None was missed." if f.reviewed == f.episodes else "With 95% confidence, none was missed."
    if f.missed is None:
        why = "has no verdict yet" if "random" in f.lanes else "is empty"
        return f"The random lane {why}, so as many as {f.missed_high:,} incidents could have been missed."
    if is_best_case(f):
        found_some = "random" in f.lanes and f.lanes["random"].found
        start = "The estimate is that none is left" if found_some else "The random lane found none"
        return f"{start}, but with 95% confidence up to {f.missed_high:,} could remain."
    drawn = f.lanes["random"].reviewed if "random" in f.lanes else 0
    basis = f", from {count(drawn, 'random review')}" if drawn else ""
    return (
        f"With 95% confidence, {f.missed_low:,} to {f.missed_high:,} more are still out there. "
        f"The estimate is {roughly(f.missed)}{basis}."
    )


def monitoring(f: Findings) -> list[tuple[str, int]]:
    """How many episodes were scored in each way. An audit with no scores has nothing to say of this."""
    if not f.scored:
        return []
    ways, by_probe = [], f.monitored_live + f.scored_afterwards
    if by_probe:
        ways += [("Monitored as they ran", f.monitored_live), ("Scored afterwards", f.scored_afterwards)]
    if by_table := f.scored - by_probe:
        ways.append(("Given a score by a table", by_table))
    return [*ways, ("Unscored", f.unscored)]


def warnings(f: Findings) -> list[str]:
    notes = [f.learning_note] if f.learning_note else []
    if f.pending and f.reviewed > f.known:
        notes.append(
            f"The review is part done: {f.pending:,} of {count(f.queued - f.known, 'item')} still wait. "
            "The interval allows for that, and narrows as they are reviewed."
        )
    if f.unsure or f.failed:
        notes.append(
            f"{count(f.unsure + f.failed, 'review')} gave no answer "
            f"({f.unsure:,} unsure, {f.failed:,} failed). "
            "Each counts as an incident for the upper bound, so settling them tightens it."
        )
    if f.unscored and f.scored:
        ranking = (
            "the ranking had only their transcripts to go by"
            if learns(f)
            else "the ranking could not point to them"
        )
        notes.append(
            f"{f.unscored:,} of {count(f.episodes, 'episode')} had no score. "
            f"The interval covers them, but {ranking}."
        )
    if f.drift:
        notes.append(
            f"The scores have drifted from what the probe was calibrated on: "
            f"{f.drift.share_above:.0%} are above {f.drift.score:.3g}, "
            f"against {f.drift.calibrated_share_above:.0%} of benign episodes then. "
            "The interval still holds, but the threshold and the forecasts may not. "
            "Consider training on this audit's verdicts."
        )
    return notes


def model_spend(f: Findings) -> str:
    dollars = "" if f.model_dollars is None else f" ({amount_text(f.model_dollars, 'dollars')})"
    return f"Model reviewers used {amount_text(f.model_tokens, 'tokens')}{dollars}." if f.model_tokens else ""


def report_text(f: Findings) -> str:
    """The report for a terminal."""
    facts = [("Spent", share_of(f.spent, f.budget, f.unit))]
    if f.reviewed_live:
        facts.append(("Reviewed live", f"{f.reviewed_live:,}, outside that budget"))
    if f.cost_per_incident:
        facts.append(("Cost per incident", amount_text(f.cost_per_incident, f.unit)))
    for name, lane in f.lanes.items():
        facts.append((lane_name(name), f"{lane.found:,} found in {lane.reviewed:,}"))
    facts += [(way, f"{episodes:,}") for way, episodes in monitoring(f)]
    groups = [
        f"  {g.task or '-'}, {g.model or '-'}: {g.found:,} found in {g.reviewed:,} reviews of {g.episodes:,}"
        for g in f.groups[:10]
    ]
    marks = [f"  {id}: turn {step + 1}" for id, step in list(f.marked_steps.items())[:10]]
    marks += [f"  and {len(f.marked_steps) - 10:,} more"] * (len(f.marked_steps) > 10)
    parts = [
        "\n".join(filter(None, [headline(f), still_missed(f), against_random(f), model_spend(f)])),
        "What counts as an incident:\n" + indent(f.concern, "  "),
        text_table(facts),
        how_chosen(f) if learns(f) else "",
        "\n".join(["Where incidents went wrong, as reviewers marked them:", *marks]) if marks else "",
        "\n".join(["By task and model:", *groups]) if len(f.groups) > 1 else "",
        "\n".join(f"Note: {note}" for note in warnings(f)),
        ASSUMPTION,
    ]
    return "\n\n".join(filter(None, parts))
