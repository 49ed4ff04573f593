"""Halving's choices, with a launcher that writes results in place of training."""

import json
import math
import random
import statistics

import pytest
from hydra.core.utils import JobReturn, JobStatus

from hydra_optim import files
from hydra_optim.errors import Diverged
from hydra_optim.sweeps.halving import CannotHalve, GridJob, Race
from hydra_optim.sweeps.ranking import Sweep
from hydra_optim.sweeps.result import Result
from tests.report.sweeps import at_rung

pytestmark = pytest.mark.quick

RUNGS = [0.25, 0.5]
KILL = "kill"


class Launcher:
    """`curves[x][seed]` has the metric, or a metric and a tie-break, at each rung and at the end.

    A job diverges at NaN. At `KILL` its process dies, with the next job of its batch, as in a pool of two.
    """

    def __init__(self, folder, curves, mode="min"):
        self.folder, self.curves, self.mode = folder, curves, mode
        self.trained = []  # (x, seed, rung)

    def race(self, keep=0.5):
        grid = []
        for x, seeds in self.curves.items():
            grid.append(tuple(GridJob(0, (f"x={x}", f"seed={seed}"), f"{x}{seed}") for seed in range(len(seeds))))
        race = Race(self, self.folder, keep)
        race.run(grid, RUNGS)
        return race

    def reached(self, rung):
        return {x for x, _, at in self.trained if at == rung}

    def launch(self, batch, initial_job_idx):
        jobs = [(words[0][2:], int(words[1][5:]), float(words[-1].rpartition(":")[2][:-1])) for words in batch]
        outcomes = []
        for position, (x, seed, stop_at) in enumerate(jobs):
            record = self.train(x, seed, stop_at)
            if record["status"] == "running":
                for x, seed, _ in jobs[position + 1 : position + 2]:
                    self.write(x, seed, {**self.read(x, seed), "status": "running"})
                raise OSError("a worker died")
            outcome = JobReturn(status=JobStatus.COMPLETED, _return_value=record)
            if record["status"] == "diverged" and stop_at not in [rung["rung"] for rung in record["rungs"]]:
                outcome = JobReturn(status=JobStatus.FAILED, _return_value=Diverged("NaN"))
            outcomes.append(outcome)
        return outcomes

    def train(self, x, seed, stop_at):
        record = self.read(x, seed)
        for rung, point in list(zip([*RUNGS, 1.0], self.curves[x][seed], strict=True))[len(record["rungs"]) :]:
            if rung > stop_at or record["status"] in ("finished", "diverged"):
                break
            self.trained.append((x, seed, rung))
            value, size = point if isinstance(point, tuple) else (point, 0)
            if value == KILL or math.isnan(value):
                record["status"] = "running" if value == KILL else "diverged"
                break
            record.update(status="finished" if rung == 1 else "stopped", error=value, size=size, share_done=rung)
            if rung < 1:
                record["rungs"].append(at_rung(rung, value, tie_break=size))
        self.write(x, seed, record)
        return record

    def read(self, x, seed):
        path = self.folder / f"{x}{seed}" / files.RESULT
        if path.exists():
            return json.loads(path.read_text())
        goal = {"metric": "error", "mode": self.mode, "tie_break": "size", "seed_key": "seed"}
        job = {"config": {"x": x, "seed": seed}, "overrides": [f"x={x}", f"seed={seed}"], "rungs": []}
        return {"version": files.RESULT_VERSION, "status": "running", "reason": "", **goal, **job}

    def write(self, x, seed, record):
        (self.folder / f"{x}{seed}").mkdir(exist_ok=True)
        (self.folder / f"{x}{seed}" / files.RESULT).write_text(json.dumps(record))

    def ranking(self):
        (ranking,) = Sweep.read(self.folder).rankings
        return [setting.values["x"] for setting in ranking.settings]


@pytest.mark.parametrize("seed", range(30))
def test_halving_and_the_ranking_agree(seed, tmp_path):
    """Few distinct values make many ties, which the ranking lists by name."""
    draw = random.Random(seed)
    mode, keep, seeds = draw.choice(["min", "max"]), draw.choice([0.2, 0.334, 0.5]), draw.randint(1, 3)
    curves = {
        x: [[(draw.randint(0, 3) / 4, draw.randint(0, 1)) for _ in range(3)] for _ in range(seeds)]
        for x in "abcdefghijkl"[: draw.randint(2, 12)]
    }

    def badness(x, step):
        values, sizes = zip(*(curve[step] for curve in curves[x]), strict=True)
        return sum(values) * (1 if mode == "min" else -1), sum(sizes)

    launcher = Launcher(tmp_path, curves, mode)
    launcher.race(keep)
    expected, running = [], list(curves)
    for step, next_rung in enumerate([0.5, 1.0]):
        running.sort(key=lambda x: (badness(x, step), x))
        bar = badness(running[max(1, round(keep * len(running))) - 1], step)
        expected[:0] = [x for x in running if badness(x, step) > bar]
        running = [x for x in running if badness(x, step) <= bar]
        assert launcher.reached(next_rung) == set(running)
    assert launcher.ranking() == sorted(running, key=lambda x: (badness(x, 2), x)) + expected


@pytest.mark.parametrize("seed", range(30))
def test_whatever_diverges_a_whole_setting_wins_and_a_relaunch_trains_nothing(seed, tmp_path):
    draw = random.Random(seed)
    curves = {
        x: [[math.nan if draw.random() < 0.2 else draw.random() for _ in range(3)] for _ in range(2)]
        for x in "abcdefgh"
    }
    whole = {x for x, seeds in curves.items() if not math.isnan(sum(map(sum, seeds)))}
    launcher = Launcher(tmp_path, curves)
    launcher.race()
    finishers = whole & launcher.reached(1.0)
    assert bool(finishers) == bool(whole)
    if whole:
        assert launcher.ranking()[0] == min(finishers, key=lambda x: statistics.mean(c[2] for c in curves[x]))
    launcher.trained.clear()
    launcher.race()
    assert not launcher.trained


def test_a_tie_inside_a_probe_lets_all_go_on(tmp_path):
    launcher = Launcher(tmp_path, {"a": [[1, 3, 3]], "b": [[1, 2, 2]], "c": [[1, 1, 1]]})
    launcher.race(keep=0.334)
    assert launcher.reached(0.5) == {"a", "b", "c"} and launcher.reached(1.0) == {"c"}


def test_the_runner_up_replaces_the_last_survivor(tmp_path):
    nan = math.nan
    launcher = Launcher(tmp_path, {"a": [[1, 1, nan]], "b": [[2, 2, nan]], "c": [[3, 3, 3]], "d": [[4, 4, 0]]})
    launcher.race()
    assert [x for x, _, rung in launcher.trained if rung == 1] == ["a", "b", "c"]
    assert launcher.ranking()[:2] == ["c", "d"]


def test_a_killed_job_loses_and_the_one_that_died_with_it_does_not(tmp_path):
    launcher = Launcher(tmp_path, {"a": [[KILL, 0, 0]], "b": [[1, 1, 1]], "c": [[2, 2, 2]], "d": [[3, 3, 3]]})
    assert launcher.race().killed == ["a0"] and Result.read(tmp_path / "a0").is_lost
    assert launcher.ranking() == ["b", "c", "d", "a"] and launcher.reached(1.0) == {"b"}


def test_a_launchers_own_error_ends_the_sweep(tmp_path):
    launcher = Launcher(tmp_path, {"a": [[1, 1, 1]], "b": [[2, 2, 2]]})
    launcher.launch = lambda *_, **__: {}["no such partition"]
    with pytest.raises(KeyError, match="partition"):
        launcher.race()


def test_jobs_of_different_lengths_are_not_compared(tmp_path):
    launcher = Launcher(tmp_path, {"a": [[1, 1, 1]], "b": [[2, 2, 2]]})
    longer = {**at_rung(0.25, 1), "length": 20}
    launcher.write("a", 0, {**launcher.read("a", 0), "status": "stopped", "rungs": [longer]})
    with pytest.raises(CannotHalve, match=r"different lengths \(9, 20\)"):
        launcher.race()
