"""Going on with a run: what its checkpoint holds, and what happens when its folder isn't as it was left."""

import functools
import gc
import math
import os
import resource
import shutil
import signal
import weakref
from unittest import mock

import pytest
import torch
import torchvision
from filelock import FileLock
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, checkpoint_files
from hydra_optim.random_state import RandomState
from tests.commands import checkpoint, contents, die_at, result, rows, start
from tests.runs import apps
from tests.runs.apps import Problem, assert_same_run, once, sweep


def test_the_same_command_continues_and_then_does_nothing(half_done, unbroken):
    assert result(half_done)["status"] == "failed" and "the app's own" in result(half_done)["reason"]
    said = once(half_done, "workers=3").out
    assert "at update 8" in said and "Warning" not in said
    assert_same_run(half_done, unbroken)
    before = contents(half_done)
    assert "is finished" in once(half_done, function=lambda cfg, run: 1 / 0).out
    assert contents(half_done) == before


def test_a_run_resumes_quietly_after_its_source_was_edited(half_done):
    first = result(half_done)["code"]
    with mock.patch("hydra_optim.runs.command_line.digest_of_code", return_value="edited"):
        assert "Warning" not in once(half_done).out
    assert result(half_done)["code"] == checkpoint(half_done)["code"] == [*first, "edited"]


@pytest.mark.parametrize(
    "count", [count if count == 8 else pytest.param(count, marks=pytest.mark.zoo) for count in range(1, 15)]
)
def test_killed_before_a_write(count, unbroken, tmp_path):
    kill = functools.partial(die_at, "replace", count)
    process = start([f"hydra.run.dir={tmp_path}/run"], tmp_path / "log", kill, apps.main)
    process.join()
    assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
    once(tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.zoo
def test_a_full_disk_leaves_the_last_checkpoint_whole(half_done, tmp_path):
    saved = (half_done / "last.pt").read_bytes()
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(saved) // 2,) * 2)
    process = start([f"hydra.run.dir={half_done}"], tmp_path / "log", limit, apps.main)
    process.join()
    said = (tmp_path / "log").read_text()
    assert process.exitcode == 1 and ".pt can't be written" in said and "Traceback" not in said
    assert (half_done / "last.pt").read_bytes() == saved and not list(half_done.glob(".*.tmp"))


def test_a_changed_config_is_refused_until_it_is_asked_for(half_done):
    before = contents(half_done)
    said = once(half_done, "optimizer.lr=0.5", "+extra=1", status=1).err
    assert "optimizer.lr 0.02 -> 0.5" in said and "extra None -> 1" in said and "add --resume" in said
    assert "seed 0 -> 1" in once(half_done, "seed=1", "--resume", status=1).err
    assert "leaves nothing to train" in once(half_done, "epochs=2", "--resume", status=1).err
    assert contents(half_done) == before
    said = once(half_done, "optimizer.lr=0.002", "--resume", "schedule.min_lr=0").out
    assert "optimizer.lr 0.02 -> 0.002" in said and said.count("Warning") == 1
    assert rows(half_done)[3]["lr"] == pytest.approx(0.002 * (1 + math.cos(math.pi * 12 / 16)) / 2)


def test_a_checkpoint_resumes_in_another_folder_and_leaves_its_own(half_done, unbroken, tmp_path):
    before, origin = contents(half_done), f"+resume={half_done}/last.pt"

    def fails_before_saving(cfg, run):
        Problem(cfg, run)
        next(run.epochs(cfg.epochs))
        raise ConfigError("on purpose")

    once(tmp_path / "new", origin, resume="resume", function=fails_before_saving, status=1)
    assert "add resume=auto" in once(tmp_path / "new", origin, resume="resume", status=1).err
    assert "at update 8" in once(tmp_path / "new", "+resume=auto", resume="resume").out
    assert_same_run(tmp_path / "new", unbroken)
    assert contents(half_done) == before


def test_resuming_what_is_not_there_is_an_error(tmp_path, monkeypatch):
    for _ in range(2):  # the first attempt leaves nothing that the second takes for a run
        assert "--resume found no run" in once(tmp_path / "typo", "--resume", status=1).err
    assert "--resume found no run" in sweep(tmp_path / "sweep", "seed=0,1", "--resume", status=1).err
    monkeypatch.chdir(tmp_path)
    assert "has a timestamp" in apps.launch(apps.regression, "+resume=auto", resume="resume", status=1).err


def test_a_folder_in_use_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("hydra_optim.runs.folder._LOCK_SECONDS", 0)
    with FileLock(tmp_path / ".lock"):
        assert "in use" in once(tmp_path, status=1).err


def test_whole_rows_survive_crlf_and_a_power_cut(half_done, unbroken):
    path = half_done / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b'{"kin\0\0\0\0')
    once(half_done)
    assert_same_run(half_done, unbroken)


def zero_a_block(path):
    """Inside a tensor, where torch.load notices nothing."""
    weights = checkpoint(path.parent, path.name)["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    assert not checkpoint(path.parent, path.name)["model"]["0.weight"].any()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (os.remove, "last.pt is gone"),
        (zero_a_block, "last.pt is damaged"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "last.pt was overwritten"),
    ],
)
def test_without_a_whole_last_pt_the_run_goes_on_from_best_pt(harm, words, half_done, unbroken):
    harm(half_done / "last.pt")
    assert words in once(half_done).out
    assert_same_run(half_done, unbroken)
    assert (half_done / "damaged_last.pt").exists() == (harm is not os.remove)


def test_damage_with_nothing_to_fall_back_on_is_an_error(half_done):
    zero_a_block(half_done / "last.pt")
    assert "copy best.pt to last.pt" in once(half_done, "epochs=9", "--resume", status=1).err
    zero_a_block(half_done / "best.pt")
    before = contents(half_done)
    assert "last.pt is damaged, and there is no other" in once(half_done, status=1).err
    assert contents(half_done) == before
    with pytest.raises(ConfigError, match="is damaged"):
        checkpoint_files.read(half_done / "best.pt")


def test_damage_is_found_anywhere_and_also_in_a_file_that_torch_saved_again(tmp_path):
    path, draw = tmp_path / "last.pt", torch.Generator().manual_seed(0)
    checkpoint_files.write(path, {"weight": torch.randn(600_001, generator=draw)})
    sealed = path.read_bytes()
    torch.save(torch.load(path, mmap=False), path)
    for whole in (sealed, path.read_bytes()):
        path.write_bytes(whole)
        assert checkpoint_files.find_damage(path) is None
        for at in torch.randint(2000, len(whole) - 2000, (5,), generator=draw).tolist():
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            assert checkpoint_files.find_damage(path) == "is damaged"
        path.write_bytes(whole[:-100])
        assert checkpoint_files.find_damage(path) == "is damaged"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_files_that_are_no_good_are_named_and_run_no_code(tmp_path):
    path = tmp_path / "file.pt"
    for content, words in [
        ({"format": "hydra_optim", "version": 99}, "format version 99"),
        ({"model": Trap(tmp_path / "ran")}, r"mkdir\), and loading them could run code"),
        ([1], "it holds a list"),
    ]:
        torch.save(content, path)
        with pytest.raises(ConfigError, match=words):
            checkpoint_files.read(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ConfigError, match="cut short"):
        checkpoint_files.read(path)
    assert not (tmp_path / "ran").exists()


def writing(write, in_epoch=None):
    """An app whose best epoch is its first."""

    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(cfg.epochs, patience=cfg.patience):
            problem.train_epoch()
            run.log(val_loss=epoch)
            if epoch == in_epoch:
                write(run.folder)
        if in_epoch is None:
            write(run.folder)

    return function


def test_touching_or_copying_a_runs_files_changes_nothing(tmp_path):
    def touch(folder):
        for name in ("best.pt", "last.pt", "result.json"):
            shutil.move(shutil.copy(folder / name, folder / "copy"), folder / name)

    assert "Warning" not in once(tmp_path, "patience=9", function=writing(touch, in_epoch=2)).out
    assert not list(tmp_path.glob("app_*")) and checkpoint(tmp_path, "best.pt")["run"]["done"] == 1


def test_an_app_that_writes_last_pt_in_its_loop_is_stopped_and_loses_nothing(tmp_path):
    function = writing(lambda folder: torch.save("mine", folder / "last.pt"), in_epoch=1)
    assert "Yours is now app_last.pt" in once(tmp_path, function=function, status=1).err
    assert checkpoint(tmp_path, "app_last.pt") == "mine" and checkpoint(tmp_path)["run"]["done"] == 2


def test_files_that_an_app_overwrites_after_its_loop_are_written_again_or_named_as_lost(tmp_path):
    def overwrite(folder):
        torch.save("mine", folder / "last.pt")
        (folder / "result.json").write_text("mine")

    said = once(tmp_path, function=writing(overwrite)).out
    assert "app_last.pt" in said and (tmp_path / "app_result.json").read_text() == "mine"
    assert result(tmp_path)["status"] == "finished" and checkpoint(tmp_path)["run"]["done"] == 4
    function = writing(lambda folder: torch.save("mine", folder / "best.pt"))
    assert "best checkpoint is lost" in once(tmp_path / "best", function=function, status=1).err


def test_a_lost_best_pt_is_named_and_the_result_matches_the_next(tmp_path):
    def lose_it(folder):
        (folder / "best.pt").unlink()
        raise ConfigError("on purpose")

    once(tmp_path, "patience=9", function=writing(lose_it, in_epoch=2), status=1)
    assert "best.pt is gone" in once(tmp_path, "patience=9", function=writing(id)).out
    assert result(tmp_path)["best_epoch"] == checkpoint(tmp_path, "best.pt")["run"]["done"] == 3


class Stop(ConfigError):
    pass


def broken_and_unbroken(function, tmp_path, *arguments, status=0, **keys):
    """`function(cfg, run, stop_in)` fails in that epoch. Gives what the relaunch says."""
    torch.manual_seed(1)
    once(tmp_path / "unbroken", *arguments, function=lambda cfg, run: function(cfg, run, None), **keys)
    torch.manual_seed(1)
    once(tmp_path / "resumed", *arguments, function=lambda cfg, run: function(cfg, run, 2), status=1, **keys)
    torch.manual_seed(2)  # as in a new process
    said = once(
        tmp_path / "resumed", *arguments, function=lambda cfg, run: function(cfg, run, None), status=status, **keys
    )
    if not status:
        assert rows(tmp_path / "resumed") == rows(tmp_path / "unbroken") and "Warning" not in said.out
    return said


def epochs(run, stop_in):
    for epoch in run.epochs(4):
        if epoch == stop_in:
            raise Stop("on purpose")
        yield epoch


def update(loss, *pairs):
    loss.backward()
    for optimizer, scheduler in pairs:
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return loss


def test_a_run_without_a_seed_resumes_on_the_same_split(tmp_path):
    def function(cfg, run, stop_in):
        train, _ = torch.utils.data.random_split(range(100), [90, 10])
        run.keep(model=nn.Linear(1, 1))
        for _ in epochs(run, stop_in):
            run.log(val_loss=sum(train))

    broken_and_unbroken(function, tmp_path, seed=None)


def test_a_sweeps_jobs_share_a_drawn_seed_and_another_run_draws_its_own(tmp_path):
    for name in ("one", "other"):
        sweep(tmp_path / name, "seed=null", "epochs=1,2", function=lambda cfg: torch.initial_seed())
    found = [[result(path.parent) for path in (tmp_path / name).glob("*/result.json")] for name in ("one", "other")]
    one, other = ([job[key] for job in jobs for key in ("val_loss", "drawn_seed")] for jobs in found)
    assert one == one[:1] * 4 and other == other[:1] * 4 and one != other


@pytest.mark.parametrize("named", [False, pytest.param(True, marks=pytest.mark.zoo)])
def test_all_that_is_built_in_a_run_is_kept_with_its_added_parameters(named, tmp_path):
    def function(cfg, run, stop_in):
        generator, critic, scale = nn.Linear(2, 2), nn.Linear(2, 1), nn.Parameter(torch.ones(()))
        pairs = [hydra_optim.build(cfg, model, total_steps=4) for model in (generator, critic)]
        pairs[0][0].add_param_group({"params": [scale]})
        if named:
            run.keep(critic=critic, generator=generator, optimizer=pairs[1][0])
        for _ in epochs(run, stop_in):
            run.log(val_loss=update(scale * critic(generator(torch.randn(2))).square(), *pairs))

    broken_and_unbroken(function, tmp_path)
    models = {"critic", "generator"} if named else {"model", "model_2"}
    names = {*models, "optimizer", "optimizer_2", "scheduler", "scheduler_2"}
    assert {key for key in checkpoint(tmp_path / "resumed") if key.startswith((*models, "mod", "opt", "sch"))} == names
    assert rows(tmp_path / "resumed")[-1]["update"] == 4


@pytest.mark.parametrize("change", ["group", "build"])
def test_what_the_loop_adds_resumes_only_when_it_is_set_up_again(change, tmp_path):
    def function(cfg, run, stop_in, mended=False):
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
        pair = run.build(model)

        def unfreeze():
            model.requires_grad_()
            if change == "build":
                return hydra_optim.build(cfg, model)
            pair[0].add_param_group({"params": model[0].parameters()})
            return pair

        if mended and run.resuming:
            pair = unfreeze()
        for epoch in epochs(run, stop_in):
            if epoch == 1:
                pair = unfreeze()
            run.log(val_loss=update(model(torch.randn(2)).square(), pair))

    said = broken_and_unbroken(function, tmp_path, "schedule=constant", status=1).err
    assert {"group": "add_param_group", "build": "built inside its loop"}[change] in said
    once(tmp_path / "resumed", "schedule=constant", function=lambda cfg, run: function(cfg, run, None, mended=True))
    assert rows(tmp_path / "resumed") == rows(tmp_path / "unbroken")


def test_a_build_that_the_app_drops_is_freed_and_not_kept(tmp_path):
    def function(cfg, run):
        def trial():
            model = nn.Linear(2, 1)
            update(model(torch.ones(2)), pair := hydra_optim.build(cfg, model, total_steps=9))
            return weakref.ref(pair[0])

        dropped = [trial(), trial()]
        gc.collect()
        assert [reference() for reference in dropped] == [None, None]
        trial()
        apps.regression(cfg, run)

    once(tmp_path, "epochs=1", function=function)
    assert "optimizer_2" not in checkpoint(tmp_path)


@pytest.mark.zoo
def test_builds_that_every_epoch_makes_anew_resume(tmp_path):
    def function(cfg, run, stop_in):
        run.keep(model=(model := nn.Linear(2, 1)))
        for _ in epochs(run, stop_in):
            update(model(torch.randn(2)).square(), hydra_optim.build(cfg, model))
            probe = nn.Linear(1, 1)
            run.log(val_loss=update(probe(model(torch.ones(2)).detach()), hydra_optim.build(cfg, probe)))

    broken_and_unbroken(function, tmp_path, "schedule=constant")


def test_a_module_that_reads_its_version_resumes(one_rank, tmp_path):
    def function(cfg, run, stop_in):
        model = torchvision.models.MNASNet(0.05, num_classes=2)
        del model.layers[9:], model.classifier
        run.keep(model=model)
        for _ in epochs(run, stop_in):
            model.layers(torch.randn(2, 3, 8, 8))
            run.log(val_loss=model.layers[1].running_mean.sum())

    broken_and_unbroken(function, tmp_path)
    assert checkpoint(tmp_path / "resumed")["model"]._metadata[""]["version"] == 2


def test_every_gpus_generator_is_saved():
    generators = {0: "first", 1: "second"}
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "get_rng_state": lambda device=0: generators[device],
        "get_rng_state_all": lambda: list(generators.values()),
        "set_rng_state": lambda state, device=0: generators.update({device: state}),
    }
    with mock.patch.multiple(torch.cuda, **cuda):
        saved = RandomState().state_dict()
        generators.clear()
        RandomState().load_state_dict(saved)
    assert generators == {0: "first", 1: "second"}
