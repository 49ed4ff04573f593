"""What is particular to the trainer: its place inside an epoch, its loader's workers, and `train.resume`."""

import functools
import random
import shlex
import shutil
import signal
import time

import pytest

from tests.commands import (
    TINY,
    assert_same_run,
    call,
    checkpoint,
    contents,
    result,
    rows,
    start,
    train,
    wait_until,
    write_images,
)
from tests.train.support import signal_group_at, zoo


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Everything that has state or draws random numbers: 20 updates, in 4 epochs."""
    images = write_images(tmp_path_factory.mktemp("images"), count=20)
    return [
        *TINY,
        *f"data=folder data.root={images} data.auto_augment=rand-m5 data.random_erase=0.5 data.workers=0".split(),
        "+model.batch_norm=true",
        "train.mixup=0.5",
        "train.precision=fp16",
        "clip=global_norm",
        "schedule.warmup=3",
        "train.epochs=4",
        "train.batch_size=5",
        "train.accumulate=2",
        "train.log_every=1",
        "train.checkpoint_every=2",
    ]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"), *job)
    return folder


@pytest.mark.zoo
def test_killed_again_and_again_at_random_moments(job, unbroken, tmp_path):
    folder, draw, kills = tmp_path / "run", random.Random(0), 0
    while True:
        goal = len(rows(folder)) + draw.randint(4, 9)
        process = start([*job, "train.resume=auto", f"hydra.run.dir={folder}"], tmp_path / "log")
        wait_until(lambda: len(rows(folder)) >= goal or not process.is_alive())  # noqa: B023
        time.sleep(draw.random() * 0.05)
        process.kill(), process.join()
        if result(folder)["status"] == "finished":
            break
        assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
        assert all(checkpoint(folder, path.name)["format"] == "hydra_optim" for path in folder.glob("*.pt"))
        kills += 1
    assert kills
    assert_same_run(folder, unbroken)


def interrupted(job, tmp_path, number=signal.SIGTERM, update=6):
    arguments = [*job, f"hydra.run.dir={tmp_path}/run"]
    process = start(arguments, tmp_path / "log", functools.partial(signal_group_at, number, update))
    process.join()
    assert process.exitcode == 128 + number, (tmp_path / "log").read_text()
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("number", "update", "saved"),
    [(signal.SIGTERM, 7, 8), (signal.SIGINT, 5, 5), zoo(signal.SIGTERM, 20, 20)],
)
def test_a_signal_saves_and_says_how_to_go_on(number, update, saved, job, unbroken, tmp_path):
    folder = interrupted(job, tmp_path, number, update)
    assert result(folder)["status"] == "interrupted" and checkpoint(folder)["progress"]["updates"] == saved
    command = shlex.split((tmp_path / "log").read_text().split("To go on:")[1])
    assert call("train", *command[1:]).status == 0
    assert_same_run(folder, unbroken)


@pytest.mark.zoo
def test_loader_workers_change_nothing_and_outlast_a_signal(job, tmp_path):
    train(tmp_path / "none", *job, "train.threads=2")
    folder = interrupted([*job, "train.threads=2", "data.workers=2"], tmp_path)
    train(folder, *job, "train.threads=2", "train.resume=auto")
    assert_same_run(folder, tmp_path / "none")


@pytest.fixture(scope="module")
def _half_done(job, tmp_path_factory):
    return interrupted(job, tmp_path_factory.mktemp("half"))


@pytest.fixture
def half_done(_half_done, tmp_path):
    return shutil.copytree(_half_done, tmp_path / "half")


@pytest.mark.zoo
def test_a_new_folder_killed_before_its_first_save_goes_on_from_the_old(job, unbroken, half_done, tmp_path):
    arguments = [*job, f"train.resume={half_done}/last.pt", f"hydra.run.dir={tmp_path}/new"]
    start(arguments, tmp_path / "log", functools.partial(signal_group_at, signal.SIGKILL, 7)).join()
    assert len(rows(tmp_path / "new")) >= 7 and not (tmp_path / "new" / "last.pt").exists()
    assert "add train.resume=auto" in call("train", *arguments).err
    assert "at update 6" in train(tmp_path / "new", *job, "train.resume=auto").out
    assert_same_run(tmp_path / "new", unbroken)


@pytest.mark.zoo
def test_best_pt_and_the_result_agree_when_a_stretch_of_training_is_abandoned(tmp_path):
    job = *TINY, "train.epochs=7", "train.checkpoint_every=3ep", "train.batch_size=360", "optimizer.lr=0.003"
    kill = functools.partial(signal_group_at, signal.SIGKILL, 22)  # in epoch 6
    start([*job, f"hydra.run.dir={tmp_path}/run"], tmp_path / "log", kill).join()
    train(tmp_path / "run", *job, "train.resume=auto", "optimizer.lr=0")
    found, best = result(tmp_path / "run"), checkpoint(tmp_path / "run", "best.pt")["progress"]
    scores = [row["val_accuracy"] for row in rows(tmp_path / "run") if row["kind"] == "epoch"]
    assert best["epochs"] == found["best_epoch"] == 5 and scores[4] == found["best_val_accuracy"]


@pytest.mark.zoo
def test_a_changed_rate_applies_with_one_warning(job, half_done):
    outcome = train(half_done, *job, "train.resume=auto", "optimizer.lr=1e-4", "train.epochs=5")
    assert outcome.out.count("Warning") == 1
    assert "optimizer.lr 0.001 -> 0.0001; train.epochs 4 -> 5" in outcome.out
    rates = [row["lr"] for row in rows(half_done) if row["kind"] == "train"]
    assert len(rates) == 25 and max(rates[6:]) < 1e-4 < rates[5]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.seed=0", "already holds a run"),
        zoo("optimizer.lr=0.5", "optimizer.lr 0.001 -> 0.5"),
        zoo("train.resume={}/best.pt", "already holds a run"),
        zoo("train.resume=auto train.seed=1", "train.seed 0 -> 1"),
        ("train.resume=auto train.batch_size=4", "train.batch_size"),
        ("train.resume=auto data.split_seed=1", "the samples, or their split"),
        ("train.resume=auto model.checkpoint=other.pt", "model.checkpoint None -> other.pt"),
        zoo("train.resume=auto +model.dropout=0.5", "model.dropout None -> 0.5"),
        zoo("train.resume=auto optimizer=sgd", "state of adamw"),
        zoo("train.resume=auto train.epochs=1", "leaves nothing to train"),
        zoo("train.resume=auto optimizer.lr=-1", "optimizer.lr=-1"),
    ],
)
def test_another_runs_folder_is_left_as_it_was(overrides, words, job, half_done):
    before = contents(half_done)
    assert words in train(half_done, *job, *overrides.format(half_done).split(), status=1).err
    assert contents(half_done) == before


@pytest.mark.zoo
def test_a_finished_run_is_not_repeated_and_can_be_extended(job, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = contents(folder)
    assert "is finished" in train(folder, *job, "train.resume=AUTO").out
    assert "leaves nothing to train" in train(folder, *job, "train.resume=auto", "optimizer.lr=1", status=1).err
    assert contents(folder) == before
    train(folder, *job, "train.resume=auto", "train.epochs=5")
    assert result(folder)["epochs"] == 5


def test_auto_is_refused_where_the_folder_can_never_hold_anything(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "has a timestamp" in call("train", *TINY, "train.resume=auto").err
