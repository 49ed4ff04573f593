"""A ranking in words: the winner, and how far to trust it."""

from hydra_optim.errors import some
from hydra_optim.sweeps.known_keys import is_at_bound
from hydra_optim.sweeps.ranking import Ranking, Setting, Sweep
from hydra_optim.sweeps.result import TEST_PREFIX
from hydra_optim.sweeps.values import is_number, show_number, show_value

NO_BEST = "No job has finished, so there is no best setting."


def cautions(sweep: Sweep) -> list[str]:
    """What makes the jobs of a folder less comparable than their names suggest."""
    lines = []
    if sweep.differences.edited:
        lines.append(
            f"The jobs also differ in {some(sweep.differences.edited, 8)}, which no override set. "
            "A config file may have changed between launches."
        )
    if sweep.differences.side_effects:
        lines.append(f"The swept options also differ in {some(sweep.differences.side_effects, 8)}.")
    if len(sweep.rankings) > 1:
        goals = some(ranking.goal for ranking in sweep.rankings)
        lines.append(f"The jobs have different goals ({goals}), so each goal has its own ranking.")
    return lines


def verdict(ranking: Ranking) -> list[str]:
    """A line that names the best setting, then any that qualify it."""
    if not ranking.ranked:
        finished = any(job.status == "finished" for job in ranking.jobs)
        no_score = f"No finished job can be ranked by {ranking.metric}, so there is no best setting."
        return [no_score if finished else NO_BEST, *_halving_savings(ranking)]
    best = ranking.ranked[0]
    measured_on = {"average": " on the averaged weights", "raw": " on the raw weights"}.get(best.weights, "")
    lines = [f"Best: {best.label}, with {ranking.metric} {ranking.show(best.mean)}{measured_on}."]
    lines += _edge_warnings(ranking, best)
    lines += _doubts_about_lead(ranking, best)
    if len(best.scores) < best.seeds:
        lines.append(f"Only {len(best.scores)} of its {best.seeds} seeds finished.")
    lines += _test_numbers(best)
    lines += _halving_savings(ranking)
    return lines


def _edge_warnings(ranking: Ranking, best: Setting) -> list[str]:
    """A line for each key whose best value is the lowest or the highest that was tried, and could go further."""
    with_outcome = [setting for setting in ranking.settings if setting.scores or setting.diverged]
    config = best.finished[0].result["config"]
    lines = []
    for key, value in best.values.items():
        tried = {setting.values[key] for setting in with_outcome if is_number(setting.values[key])}
        if not is_number(value) or len(tried) < 2:
            continue
        if min(tried) < value < max(tried):
            continue
        side, direction = ("lower", -1) if value == min(tried) else ("upper", 1)
        if not is_at_bound(config, key, value, direction):
            lines.append(
                f"{key}={show_value(value)} is at the {side} edge of the range: the optimum may lie beyond it."
            )
    return lines


def _doubts_about_lead(ranking: Ranking, best: Setting) -> list[str]:
    if len(ranking.ranked) < 2:
        return []
    second = ranking.ranked[1]
    lead = abs((best.mean or 0) - (second.mean or 0))
    spreads = [setting.spread for setting in (best, second) if setting.spread is not None]
    if not spreads:
        advice = f"Sweep {ranking.seed_key}=0,1,2" if ranking.seed_key else "Give hydra_optim.main a seed key"
        return [f"Its lead of {ranking.show(lead)} rests on one seed. {advice} to see the spread."]
    spread = max(spreads)
    if lead > spread * (1 + 1e-9):  # rounding mustn't decide
        return []
    return [
        f"Its lead over {second.label} ({ranking.show(lead)}) is within the spread over seeds ({ranking.show(spread)})."
    ]


def _test_numbers(best: Setting) -> list[str]:
    names = [name for name in best.finished[0].result if name.startswith(TEST_PREFIX)]
    means = [f"{name} {show_number(mean)}" for name in names if (mean := best.mean_of(name)) is not None]
    return [f"It has {', '.join(means)}, which the ranking didn't use."] if means else []


def _halving_savings(ranking: Ranking) -> list[str]:
    """What halving saved. A job that ended for another reason would have ended there in a full grid too."""
    if not ranking.stopped:
        return []
    is_cut_short = any(job.status in ("running", "interrupted", "killed") for job in ranking.jobs)
    if is_cut_short or not ranking.ranked:
        return ["Halving hasn't finished: a setting that is listed as stopped may still go on."]
    stopped = f"Halving stopped {len(ranking.stopped)} of {len(ranking.settings)} settings early"
    jobs = [job for job in ranking.jobs if job.status in ("finished", "stopped", "diverged")]
    counts_updates = all(job.number("updates") for job in jobs if job.status != "diverged")
    spent = full_grid = 0.0
    for job in jobs:
        share = 1.0
        if job.status == "stopped":
            last_rung = job.rungs[-1].share if job.rungs else None
            share = job.number("share_done") or last_rung or 0
        if not share:
            return [f"{stopped}."]
        cost = (job.number("updates") or 0) if counts_updates else share
        spent += cost
        full_grid += cost / share
    amount = f"{spent:,.0f} of a full grid's {full_grid:,.0f} updates"
    if not counts_updates:
        amount = f"the length of {spent:.1f} jobs in place of {full_grid:.0f}"
    return [f"{stopped}, and ran {amount}: a saving of {1 - spent / full_grid:.0%}."]
