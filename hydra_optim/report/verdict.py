"""A ranking in words: the winner, and how far to trust it."""

import shlex

from hydra_optim.errors import some
from hydra_optim.sweeps.folder import has_checkpoints, run_folders
from hydra_optim.sweeps.known_keys import is_at_bound
from hydra_optim.sweeps.ranking import Ranking, Setting, Sweep
from hydra_optim.sweeps.result import TEST_PREFIX, Result
from hydra_optim.sweeps.values import is_number, show_number, show_value

NO_BEST = "No job has finished, so there is no best setting."
_DIGEST_SHOWN = 7  # characters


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
    if versions := code_versions(sweep.jobs):
        lines.append(_which_code(sweep, versions))
    jobs = {job.folder for job in sweep.jobs}
    if others := [run.relative_to(sweep.folder) for run in run_folders(sweep.folder) if run not in jobs]:
        lines.append(f"These runs aren't this sweep's jobs, so they aren't ranked: {some(others)}.")
    return lines


def code_versions(jobs: list[Result]) -> list[str]:
    """The versions of the app's source that the jobs ran, if there are several. An earlier release noted none."""
    versions = list(dict.fromkeys(digest for job in jobs for digest in job.code))
    return versions if len(versions) > 1 else []


def show_code(jobs: list[Result]) -> str:
    return "+".join(dict.fromkeys(digest[:_DIGEST_SHOWN] for job in jobs for digest in job.code)) or "-"


def _which_code(sweep: Sweep, versions: list[str]) -> str:
    usual = max(versions, key=lambda digest: sum(job.code == [digest] for job in sweep.jobs))
    others = [sweep.name_of(job) for job in sweep.jobs if job.code and job.code != [usual]]
    return f"The app's source has changed. These jobs ran other code than {usual[:_DIGEST_SHOWN]}: {some(others)}."


def show_metric(ranking: Ranking, number: float | None) -> str:
    """A value of the metric, or a difference of two."""
    return show_number(number, typical=ranking.settings[0].mean)


def command_to_repeat(ranking: Ranking) -> str:
    """The command of the best setting's first seed, or nothing."""
    return shlex.join(ranking.ranked[0].finished[0].command) if ranking.ranked else ""


def verdict(ranking: Ranking) -> list[str]:
    """A line that names the best setting, then any that qualify it."""
    if not ranking.ranked:
        finished = any(job.status == "finished" for job in ranking.jobs)
        no_score = f"No finished job can be ranked by {ranking.goal.metric}, so there is no best setting."
        return [no_score if finished else NO_BEST, *_halving_savings(ranking)]
    best = ranking.ranked[0]
    measured_on = {"average": " on the averaged weights", "raw": " on the raw weights"}.get(best.weights, "")
    lines = [f"Best: {best.label}, with {ranking.goal.metric} {show_metric(ranking, best.mean)}{measured_on}."]
    lines += _edge_warnings(ranking, best)
    lines += _doubts_about_lead(ranking, best)
    lines += _missing_seeds(ranking, best)
    lines += _test_numbers(ranking, best)
    lines += _halving_savings(ranking)
    lines += _where_its_weights_are(best)
    return lines


def _edge_warnings(ranking: Ranking, best: Setting) -> list[str]:
    """A line for each key whose best value is the lowest or the highest that was tried, and could go further."""
    with_outcome = [setting for setting in ranking.settings if setting.scores or setting.diverged]
    config = best.finished[0].config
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
    if second.standing.badness < best.standing.badness:  # it follows for its missing seeds
        return []
    lead = abs((best.mean or 0) - (second.mean or 0))
    if best.spread is None:
        advice = f"Sweep {ranking.seed_key}=0,1,2" if ranking.seed_key else "Give hydra_optim.main a seed key"
        return [f"Its lead of {show_metric(ranking, lead)} rests on one seed. {advice} to see the spread."]
    spread = max(best.spread, second.spread or 0)
    if lead > spread * (1 + 1e-9):  # rounding mustn't decide
        return []
    shown_lead, shown_spread = show_metric(ranking, lead), show_metric(ranking, spread)
    return [f"Its lead over {second.label} ({shown_lead}) is within the spread over seeds ({shown_spread})."]


def _missing_seeds(ranking: Ranking, best: Setting) -> list[str]:
    lines = []
    if len(best.finished) < len(best.seeds):
        lines.append(f"Only {len(best.finished)} of its {len(best.seeds)} seeds finished.")
    best_mean = min(ranking.ranked, key=lambda setting: setting.standing.badness)
    if best_mean is not best:
        lines.append(
            f"{best_mean.label} has a better mean, but only {len(best_mean.finished)} of its "
            f"{len(best_mean.seeds)} seeds finished."
        )
    return lines


def _where_its_weights_are(best: Setting) -> list[str]:
    for job in best.finished:
        if has_checkpoints(job.folder):
            return [f"Its checkpoints: {job.folder}"]
    had_checkpoints = best.finished[0].share_done is not None
    return ["Its checkpoints have been deleted. Repeat it to get its weights."] if had_checkpoints else []


def _test_numbers(ranking: Ranking, best: Setting) -> list[str]:
    used = ranking.goal.metric, ranking.goal.tie_break
    names = [name for name in best.finished[0].record if name.startswith(TEST_PREFIX) and name not in used]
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
    counts_updates = all(job.updates for job in jobs if job.status != "diverged")
    spent = full_grid = 0.0
    for job in jobs:
        share = 1.0
        if job.status == "stopped":
            share = job.share_done or 0
        if not share:
            return [f"{stopped}."]
        cost = (job.updates or 0) if counts_updates else share
        spent += cost
        full_grid += cost / share
    amount = f"{spent:,.0f} of a full grid's {full_grid:,.0f} updates"
    if not counts_updates:
        amount = f"the length of {spent:.1f} jobs in place of {full_grid:.0f}"
    return [f"{stopped}, and ran {amount}: a saving of {1 - spent / full_grid:.0%}."]
