"""A ranking in words: the winner, and how far to trust it."""

import shlex
from collections import Counter
from itertools import combinations

from hydra_optim.errors import some
from hydra_optim.sweeps.folder import has_checkpoints, path_below, run_folders
from hydra_optim.sweeps.known_keys import is_at_bound
from hydra_optim.sweeps.ranking import Ranking, Setting, Sweep
from hydra_optim.sweeps.result import TEST_PREFIX, Result, key_of
from hydra_optim.sweeps.space import Span
from hydra_optim.sweeps.values import is_number, show_number, show_value

NO_BEST = "No job has finished, so there is no best setting."
_DIGEST_SHOWN = 7  # characters


def progress(sweep: Sweep) -> str:
    counts = Counter(job.status for job in sweep.jobs)
    finished = counts.pop("finished", 0)
    others = "".join(f", {count:,} {status}" for status, count in counts.most_common())
    return f"{finished:,} of {len(sweep.jobs):,} jobs finished{others}."


def cautions(sweep: Sweep) -> list[str]:
    """What may yet change the ranking, or makes the jobs of a folder less comparable than their names suggest."""
    lines = sweep.why_unsettled()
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
    lines += _other_data(sweep)
    jobs = set(map(sweep.name_of, sweep.jobs))
    runs = [path_below(sweep.folder, run) for folder in sweep.folders for run in run_folders(folder)]
    if others := [run for run in runs if run not in jobs]:
        lines.append(f"These runs aren't this sweep's jobs, so they aren't ranked: {some(others)}.")
    return lines


def _other_data(sweep: Sweep) -> list[str]:
    """Within one sweep, a job is refused if `run.check_data` shows that."""
    if len(sweep.folders) == 1:
        return []
    checked = [job for job in sweep.jobs if job.record.get("data")]
    fingerprints = {
        folder: {str(job.record["data"]) for job in checked if job.folder.is_relative_to(folder)}
        for folder in sweep.folders
    }
    for one, other in combinations(filter(fingerprints.get, fingerprints), 2):
        if fingerprints[one].isdisjoint(fingerprints[other]):
            return [f"The jobs of {one} and of {other} ran on different data."]
    return []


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
    """The command of the best setting's main job, or nothing."""
    return shlex.join(ranking.ranked[0].main_job.command) if ranking.ranked else ""


def verdict(ranking: Ranking) -> list[str]:
    """A line that names the best setting, then any that qualify it."""
    if not ranking.ranked:
        finished = any(job.status == "finished" for job in ranking.jobs)
        no_score = f"No finished job can be ranked by {ranking.goal.metric}, so there is no best setting."
        return [no_score if finished else NO_BEST, *_savings(ranking)]
    best = ranking.ranked[0]
    measured_on = {"average": " on the averaged weights", "raw": " on the raw weights"}.get(best.weights, "")
    lines = [f"Best: {best.label}, with {ranking.goal.metric} {show_metric(ranking, best.mean)}{measured_on}."]
    lines += _tie_of_all(ranking) or [*_edge_warnings(ranking, best), *_doubts_about_lead(ranking, best)]
    lines += _missing_seeds(ranking, best)
    lines += _test_numbers(ranking, best)
    lines += _savings(ranking)
    lines += _where_it_is(best.main_job)
    return lines


def _tie_of_all(ranking: Ranking) -> list[str]:
    if len(ranking.ranked) < 2 or len({setting.standing for setting in ranking.ranked}) > 1:
        return []
    return [
        f"It is only the first of {len(ranking.ranked)} settings with exactly the same {ranking.goal.metric}. Check "
        f"that the app uses {some(ranking.keys)}."
    ]


def _edge_warnings(ranking: Ranking, best: Setting) -> list[str]:
    """A line for each key whose best value is at an end of what was tried or could be drawn, and could go further."""
    with_outcome = [setting for setting in ranking.settings if setting.scores or setting.diverged]
    config = best.finished[0].config
    lines = []
    for key, value in best.values.items():
        if not is_number(value):
            continue
        tried = [setting.values[key] for setting in with_outcome if is_number(setting.values[key])]
        if len(set(tried)) < 3 and not _was_swept(ranking, key):  # one other value, as from --top, makes no range
            continue
        span = (ranking.space or {}).get(key, Span(value, value)).widened(min(tried), max(tried))
        if (edge := span.edge_at(value)) is None:
            continue
        side, direction = ("lower", -1) if edge == span.low else ("upper", 1)
        if not is_at_bound(config, key, edge, direction):
            where = "at" if value == edge else "near"
            lines.append(
                f"{key}={show_value(value)} is {where} the {side} edge of the range: the optimum may lie beyond it."
            )
    return lines


def _was_swept(ranking: Ranking, key: str) -> bool:
    if ranking.space is not None:
        return key in ranking.space
    return all(key in map(key_of, job.overrides) for job in ranking.jobs)


def _doubts_about_lead(ranking: Ranking, best: Setting) -> list[str]:
    if len(ranking.ranked) < 2:
        return []
    second = ranking.ranked[1]
    if second.standing.badness < best.standing.badness:  # it follows for its missing seeds
        return []
    lead = abs((best.mean or 0) - (second.mean or 0))
    if best.spread is None:
        advice = "Give hydra_optim.main a seed key"
        if ranking.seed_key:
            advice = f"Launch with --top 3 {ranking.seed_key}=0,1,2"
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


def _where_it_is(job: Result) -> list[str]:
    lines = [f"Its folder: {job.folder}"]
    had_checkpoints = job.share_done is not None
    if had_checkpoints and not has_checkpoints(job.folder):
        lines.append("Its checkpoints have been deleted. Repeat it to get its weights.")
    return lines


def _test_numbers(ranking: Ranking, best: Setting) -> list[str]:
    used = ranking.goal.metric, ranking.goal.tie_break
    names = [name for name in best.finished[0].record if name.startswith(TEST_PREFIX) and name not in used]
    means = [f"{name} {show_number(mean)}" for name in names if (mean := best.mean_of(name)) is not None]
    return [f"It has {', '.join(means)}, which the ranking didn't use."] if means else []


def _savings(ranking: Ranking) -> list[str]:
    """What halving or pruning saved. A job that ended for another reason would have ended there without them too."""
    if not ranking.stopped:
        return []
    is_cut_short = any(job.is_unfinished for job in ranking.jobs)
    is_search = ranking.space is not None
    if not is_search and (is_cut_short or not ranking.ranked):
        return ["Halving hasn't finished: a setting that is listed as stopped may still go on."]
    sweeper, whole = ("The search", "an unpruned search's") if is_search else ("Halving", "a full grid's")
    stopped = f"{sweeper} stopped {len(ranking.stopped)} of {len(ranking.settings)} settings early"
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
    amount = f"{spent:,.0f} of {whole} {full_grid:,.0f} updates"
    if not counts_updates:
        amount = f"the length of {spent:.1f} jobs in place of {full_grid:.0f}"
    return [f"{stopped}, and ran {amount}: a saving of {1 - spent / full_grid:.0%}."]
