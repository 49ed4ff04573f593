"""Searches of small apps, in this process. tests/clusters has those with workers in other processes."""

import importlib.metadata
import shutil

import optuna
import pytest
import torch
import yaml

from hydra_optim import load_sweep
from hydra_optim.sweeps.space import Span, read_space
from hydra_optim.sweeps.study import JOURNAL, open_storage
from tests.commands import checkpoint, contents, result
from tests.runs import apps
from tests.sweeps.support import Kill, ends, scripted, sweep, with_checkpoints

SEARCH = "hydra/sweeper=search", "~hydra.sweeper.params", "hydra.sweeper.rungs=[0.5]"
LINE = "x=interval(0,1)"
zoo = pytest.mark.zoo


def loss_is_x(cfg, epoch):
    return cfg.x


def search(folder, *words, trials=4, function=None, **keys):
    words = *SEARCH, f"hydra.sweeper.n_trials={trials}", *words
    return sweep(folder, *words, function=function or scripted(loss_is_x), **keys)


def trials_in(folder, url=None):
    return optuna.load_study(study_name="search", storage=open_storage(folder, url)).trials


def outcomes(folder, url=None):
    return [(trial.params, trial.state.name, trial.value) for trial in trials_in(folder, url)]


def test_a_killed_search_goes_on_as_the_unbroken_one_and_prunes_the_worse_half(tmp_path):
    words = LINE, "hydra.sweeper.keep=0.5", "hydra.sweeper.sampler.seed=1"
    search(tmp_path / "whole", *words)
    drawn = [params["x"] for params, _, _ in outcomes(tmp_path / "whole")]
    goes_on = [x in sorted(drawn[: at + 1])[: max(1, (at + 1) // 2)] for at, x in enumerate(drawn)]
    assert len(set(drawn)) == 4 and not all(goes_on)
    assert ends(tmp_path / "whole") == {
        f"x={x:.12g}": ("finished", 2) if on else ("stopped", 1) for x, on in zip(drawn, goes_on, strict=True)
    }
    assert yaml.safe_load((tmp_path / "whole/optimization_results.yaml").read_text())["best_value"] == min(drawn)

    trained = []

    def mortal(cfg, epoch):
        trained.append((cfg.x, epoch))
        if len(trained) == 2:
            raise Kill
        return cfg.x

    with pytest.raises(Kill):
        search(tmp_path / "broken", *words, trials=2, function=scripted(mortal))
    search(tmp_path / "broken", *words, function=scripted(mortal))
    assert outcomes(tmp_path / "broken") == outcomes(tmp_path / "whole")
    assert trained[:3] == [(drawn[0], 0), (drawn[0], 1), (drawn[0], 1)]


@zoo
def test_a_trial_that_was_killed_after_its_pruning_trains_no_further(tmp_path):
    kills = [Kill]

    def function(cfg, run):
        scripted(loss_is_x)(cfg, run)
        if run.paused and kills:
            raise kills.pop()

    with pytest.raises(Kill):
        search(tmp_path / "broken", LINE, trials=6, function=function)
    search(tmp_path / "broken", LINE, trials=6, function=function)
    search(tmp_path / "whole", LINE, trials=6)
    assert ends(tmp_path / "broken") == ends(tmp_path / "whole")


@zoo
def test_a_trial_that_is_always_killed_is_given_up(tmp_path):
    def loss(cfg, epoch):
        if cfg.x == 0:
            raise Kill
        return cfg.x

    for _ in range(3):
        with pytest.raises(Kill):
            search(tmp_path, "x=0,1,2", function=scripted(loss))
    said = search(tmp_path, "x=0,1,2", function=scripted(loss), status=1)
    assert "x=0: It was killed 3 times" in said.err and "Best: x=1" in said.out
    assert result(tmp_path / "x=0")["status"] == "failed"
    search(tmp_path, "x=0,1,2", function=scripted(loss))


@zoo
def test_a_failed_trial_is_resumed_by_the_next_launch_and_a_diverged_one_is_not(tmp_path):
    words = "x=0,1,2", "hydra.sweeper.prune=false", "hydra.sweep.subdir=${hydra.job.num}_"
    faults = {0: lambda: 1 / 0, 1: lambda: float("nan"), 2: lambda: 2}
    said = search(tmp_path, *words, function=scripted(lambda cfg, epoch: faults[cfg.x]() if epoch else 5), status=1)
    assert "1 more job(s) failed" in said.err
    trained = []
    said = search(tmp_path, *words, function=scripted(lambda cfg, epoch: trained.append((cfg.x, epoch)) or cfg.x))
    assert trained == [(0, 1)] and "Best: x=0" in said.out and len(ends(tmp_path)) == 3


@zoo
def test_a_value_that_the_schema_refuses_fails_only_its_trial(tmp_path):
    words = ("grouping.strict=1,2.5",)
    said = search(tmp_path, *words, function=lambda cfg: 0, conf=apps.CONF, status=1)
    assert "2.5" in said.err and "Traceback" not in said.err and len(ends(tmp_path)) == 1


@zoo
def test_a_study_that_fails_at_a_rung_costs_no_checkpoint(tmp_path, monkeypatch):
    def function(cfg, run):
        run.keep(model=torch.nn.Linear(1, 1))
        for step in run.steps(4, save_every=100):
            run.log(val_loss=step)

    monkeypatch.setattr(optuna.Trial, "should_prune", lambda _: {}["the database is gone"])
    assert "the database is gone" in search(tmp_path, "x=choice(1)", function=function, status=1).err
    assert checkpoint(tmp_path / "x=1")["run"]["done"] == 2


@zoo
def test_a_search_that_only_failed_may_be_corrected(tmp_path):
    said = search(tmp_path, LINE, "hydra.sweeper.max_failure_rate=0.5", metric="val_los", status=1)
    assert "val_los hasn't been logged" in said.err and "Traceback" not in said.err and len(ends(tmp_path)) == 1
    search(tmp_path, LINE, trials=1)
    assert list(ends(tmp_path).values()) == [("finished", 2)]


def listed(folder):
    return sorted((job["x"], job["status"]) for job in load_sweep(folder).jobs)


@zoo
def test_the_jobs_that_a_corrected_config_replaces_are_no_longer_listed(tmp_path):
    def function(cfg):
        return {"lines": cfg.x}[cfg.data.name]

    search(tmp_path, "x=1,2", "data.name=lnies", function=function, status=1)
    search(tmp_path, "x=1,2", "data.name=liens", function=function, status=1)
    search(tmp_path, "x=1,2", "data.name=lnies", function=function, status=1)
    assert [job["data.name"] for job in load_sweep(tmp_path).jobs] == ["lnies", "lnies"]
    said = search(tmp_path, "x=1,2", "data.name=lines", function=function).out
    assert listed(tmp_path) == [(1, "finished"), (2, "finished")] and len(ends(tmp_path)) == 6
    assert "failed" not in said and "aren't ranked" not in said


@zoo
@pytest.mark.parametrize(("words", "x"), [(["x=choice(1)", "epochs=4", "--resume"], 1), (["x=choice(5)"], 5)])
def test_a_killed_job_that_another_config_or_space_replaces_is_no_longer_listed(words, x, tmp_path):
    def killed(cfg, epoch):
        raise Kill

    with pytest.raises(Kill):
        search(tmp_path, "x=choice(1)", function=scripted(killed))
    assert "settled" not in search(tmp_path, *words).out and listed(tmp_path) == [(x, "finished")]


@zoo
def test_the_space_may_be_corrected_until_a_trial_has_a_value(tmp_path):
    def function(cfg):
        return [5, 6, 7][cfg.x]

    search(tmp_path, "x=8,9", trials=2, function=function, status=1)
    search(tmp_path, "x=1,2", trials=2, function=function)
    assert listed(tmp_path) == [(1, "finished"), (2, "finished")] and read_space([tmp_path]) == {"x": Span(1, 2)}
    assert "another search space" in search(tmp_path, "x=0,1", function=function, status=1).err


@zoo
def test_a_default_space_that_does_not_fit_is_named(tmp_path):
    said = apps.sweep(tmp_path, "hydra/sweeper=search", status=1).err
    assert "grouping.layer_decay is not a key here" in said and "'~hydra.sweeper.params'" in said
    said = apps.sweep(tmp_path, "hydra/sweeper=search", "grouping=layer_decay", "epohcs=1,2", status=1).err
    assert "epohcs" in said and "default space" not in said


@zoo
@pytest.mark.parametrize(
    ("words", "last_epoch"),
    [
        ([], 1),
        (["schedule.warmup=5"], 2),
        (["schedule.warmup=9"], 3),
        (["+grouping.rules.late={match:'0.*',start:8}"], 3),
        (["+grouping.rules.late={match:'0.*',start:2,warmup:4}"], 2),
        (["schedule.warmup=13"], 4),
    ],
)
def test_no_trial_is_pruned_in_a_warm_up_or_before_a_stage(words, last_epoch, tmp_path):
    seen = []

    def ever_worse(cfg, epoch):
        seen.extend({cfg.optimizer.lr} - set(seen))
        return len(seen)

    words = "hydra.sweeper.rungs=[0.25,0.5,0.75]", "optimizer.lr=0.01,0.02", "schedule.warmup=0", *words
    search(tmp_path, *words, function=apps.scripted(ever_worse), conf=apps.CONF)
    assert [ends(tmp_path)[f"optimizer.lr={lr}"][1] for lr in seen] == [4, last_epoch]


@zoo
@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 3)])
def test_an_app_that_cannot_pause_is_searched_unless_pruning_is_asked_for(mode, best, tmp_path):
    words = "x=1,2,3", "hydra/sweeper/sampler=random"
    assert f"Best: x={best}" in search(tmp_path / "a", *words, function=lambda cfg: cfg.x, mode=mode).out
    assert yaml.safe_load((tmp_path / "a/optimization_results.yaml").read_text())["best_params"] == {"x": best}
    said = search(tmp_path / "b", *words, "hydra.sweeper.prune=true", function=lambda cfg: cfg.x, status=1)
    assert "hydra.sweeper.prune=true can't be used: main takes no `run`" in said.err


def suggest_name(cfg, trial):
    trial.suggest_categorical("data.name", ["a", "b"])


@zoo
def test_a_database_goes_on_from_another_folder_and_only_the_best_checkpoint_stays(tmp_path):
    url = f"sqlite:///{tmp_path}/s.db"
    words = (
        LINE,
        f"hydra.sweeper.storage={url}",
        f"hydra.sweeper.custom_search_space={__name__}.suggest_name",
    )
    search(tmp_path / "first", *words, trials=1)
    search(tmp_path / "second", *words, "--keep-checkpoints=1", trials=5)
    found = outcomes(tmp_path, url)
    assert len({params["x"] for params, _, _ in found}) == 5 and len(ends(tmp_path / "second")) == 4
    assert all(name.startswith("data.name=") for name in ends(tmp_path / "second"))
    finished = [name for name, (status, _) in ends(tmp_path / "second").items() if status == "finished"]
    assert len(finished) < 4 and with_checkpoints(tmp_path / "second") <= set(finished)
    assert not list(tmp_path.glob(f"*/{JOURNAL}"))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hydra_optim.report.gallery.draw_sections", lambda *_: [])
        search(folder, LINE, trials=1)
    return folder


def work_in(folder):
    return {path: content for path, content in contents(folder).items() if path.suffix not in (".html", ".csv")}


@pytest.mark.parametrize(
    ("words", "keys", "message"),
    [
        (["x=interval(0,2)"], {}, "has another search space, for x."),
        ([LINE], {"metric": "other"}, "has the metric val_loss, and not other."),
        ([LINE], {"mode": "max"}, "doesn't maximize its metric."),
        pytest.param([LINE, "epochs=3"], {}, "has other values of epochs (it has epochs=2).", marks=zoo),
        pytest.param([LINE, "+more=1,2"], {}, "has another search space, for more.", marks=zoo),
        ([LINE, "seed=0,1,2"], {}, "--top 3 seed=0,1,2"),
        pytest.param([LINE, "seed=range(3)"], {"seed": "train.seed"}, "--top 3 seed=0,1,2", marks=zoo),
        pytest.param([LINE, "y=1,2"], {}, "Could not override 'y'", marks=zoo),
        pytest.param(["x=1"], {}, "There is nothing to search.", marks=zoo),
        pytest.param([LINE, "hydra.sweeper.n_jobs=0"], {}, "hydra.sweeper.n_jobs=0", marks=zoo),
        pytest.param([LINE, "+hydra.sweeper.prunes=true"], {}, "Did you mean prune", marks=zoo),
        pytest.param([LINE, "+hydra.sweeper.sampler.sed=1"], {}, "sampler can't be built", marks=zoo),
        pytest.param([LINE, "hydra.sweeper.direction=maximize"], {}, "the app has mode='min'", marks=zoo),
        pytest.param([LINE, "hydra.sweeper.storage=nonsense"], {}, "storage can't be opened", marks=zoo),
    ],
)
def test_a_wrong_launch_is_refused_and_changes_nothing(words, keys, message, stored):
    before = work_in(stored)
    said = search(stored, *words, status=1, **keys)
    assert message in said.err and "Traceback" not in said.err and work_in(stored) == before
    assert "Best:" not in said.out


@zoo
@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-9], lambda text: b"\xff\0\n" + text, lambda text: text + b"{}\n", lambda text: text + b"x\n"],
)
def test_a_damaged_study_is_named_and_its_jobs_outlive_it(damage, stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "copy")
    (folder / JOURNAL).write_bytes(damage((folder / JOURNAL).read_bytes()))
    before = work_in(folder)
    assert f"{JOURNAL} is damaged" in search(folder, LINE, status=1).err and work_in(folder) == before
    (folder / JOURNAL).unlink()
    search(folder, LINE, trials=1, function=scripted(lambda *_: 1 / 0))
    assert outcomes(folder) == outcomes(stored)


@zoo
@pytest.mark.parametrize(("version", "message"), [(None, "pip install 'optuna>=5'"), ("2.10.1", "2.10.1 is installed")])
def test_optuna_is_missing_or_too_old(version, message, tmp_path, monkeypatch):
    def installed(name, real=importlib.metadata.version):
        return (version or real("no-such-package")) if name == "optuna" else real(name)

    monkeypatch.setattr(importlib.metadata, "version", installed)
    assert message in search(tmp_path, LINE, status=1).err
