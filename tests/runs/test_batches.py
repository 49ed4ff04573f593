"""`run.batches`, and resuming any app at any point."""

import functools
import io
import itertools
import os
import random
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from hydra_optim import ConfigError
from tests.commands import checkpoint, result, rows, start
from tests.runs.apps import as_app, assert_same_run, once

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|use of fork).*")

SAMPLES, BATCH = 14, 2
loaded = []  # the samples that this process has loaded


class Numbers(Dataset):
    """Each sample is its own number, plus a random fraction if it is augmented."""

    def __init__(self, augmented=False):
        self.augmented = augmented

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        loaded.append(index)
        return torch.tensor([float(index)]) + (torch.rand(()) / 2 if self.augmented else 0)


class Stream(IterableDataset):
    """It has no length, and another order in each epoch."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        order = random.Random(self.epoch).sample(range(SAMPLES), SAMPLES)
        for index in order[worker.id :: worker.num_workers] if worker else order:
            yield torch.tensor([index + random.random() / 2])


class Counter(IterableDataset):
    """It goes on in each epoch where the last one ended."""

    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield torch.tensor([float(self.count)])
            if self.count % SAMPLES == 0:
                return

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "augmented": lambda: DataLoader(Numbers(augmented=True), BATCH, shuffle=True),
    "own generator": lambda: DataLoader(Numbers(), BATCH, shuffle=True, generator=seeded()),
    "workers": lambda: DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1, persistent_workers=True),
    "distributed": lambda: DataLoader(Numbers(), BATCH, sampler=DistributedSampler(Numbers(), 1, 0)),
    "unbatched": lambda: DataLoader(torch.arange(14.0).view(7, 2, 1), None, shuffle=True),
    "list": lambda: list(torch.arange(14.0).view(7, 2, 1)),
    "stream": lambda: DataLoader(Stream(), BATCH),
    "stream in a worker": lambda: DataLoader(Stream(), BATCH, num_workers=1),
    "stateful": lambda: StatefulDataLoader(Numbers(augmented=True), BATCH, shuffle=True),
    "stateful in a worker": lambda: StatefulDataLoader(Numbers(), BATCH, shuffle=True, num_workers=1),
    "stateful dataset": lambda: StatefulDataLoader(Counter(), BATCH),
}


class Killed(BaseException):
    """No handler of the run's sees it, so it leaves the folder as `kill -9` does."""


def kill():
    raise Killed


def terminate():
    signal.raise_signal(signal.SIGTERM)


def app(make_loader, at=None, then=terminate, accumulate=1, minutes=30):
    """7 batches an epoch. `then` is called in the batch `at`, counted through the run."""

    def function(cfg, run):
        loader, per_epoch = make_loader(), -(-7 // accumulate)
        model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
        optimizer, scheduler = run.build(model, total_steps=cfg.epochs * per_epoch, steps_per_epoch=per_epoch)
        for epoch in run.epochs(cfg.epochs, patience=cfg.patience):
            batches = run.batches(loader, minutes=minutes)
            for number, batch in enumerate(batches, batches.start):
                if 7 * epoch + number == at:
                    then()
                loss = model.train()(batch).square().mean()
                loss.backward()
                if (number + 1) % accumulate == 0 or number == 6:
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                run.log(first=batch[0], second=batch[-1])
            with optimizer.averaged() if optimizer.keeps_average else torch.no_grad():
                val_loss = model.eval()(torch.ones(1, 1)).square().item()
            if cfg.schedule.get("patience") is not None:
                scheduler.step(metric=val_loss)
            run.log(val_loss=val_loss, last_loss=loss)

    return function


def samples(folder):
    return [row[key] for row in rows(folder) if row["kind"] == "train" for key in ("first", "second")]


IN_MAKE_TEST = ("persistent", "stream", "stateful")


@pytest.mark.parametrize(
    "kind", [kind if kind in IN_MAKE_TEST else pytest.param(kind, marks=pytest.mark.zoo) for kind in LOADERS]
)
def test_a_loader_resumes_bit_for_bit_inside_an_epoch_and_between_two(kind, tmp_path):
    loader, resumed = LOADERS[kind], tmp_path / "resumed"
    once(tmp_path / "unbroken", "epochs=3", function=app(loader))
    once(resumed, "epochs=3", function=app(loader, at=9), status=143)
    assert (checkpoint(resumed)["run"]["done"], result(resumed)["updates"]) == (1, 10)
    once(resumed, "epochs=3", function=app(loader, at=13), status=143)  # in the last batch, so the epoch ends first
    assert checkpoint(resumed)["run"]["done"] == 2
    assert "Warning" not in once(resumed, "epochs=3", function=app(loader)).out
    assert_same_run(resumed, tmp_path / "unbroken")
    first, second = samples(resumed)[:SAMPLES], samples(resumed)[SAMPLES : 2 * SAMPLES]
    assert len({int(sample) for sample in second}) == SAMPLES and (first != second or kind == "list")


def test_an_unbroken_run_has_the_batches_of_a_plain_loop(tmp_path):
    def function(cfg, run):
        run.keep(model=nn.Linear(1, 1))
        loader, before = LOADERS["augmented"](), torch.get_rng_state()
        ours = [batch for _ in run.epochs(2) for batch in run.batches(loader, minutes=0)]
        torch.set_rng_state(before)
        return int(torch.equal(torch.cat(ours), torch.cat([*loader, *loader])))

    once(tmp_path, function=function)
    assert result(tmp_path)["val_loss"] == 1


def test_the_batches_that_are_done_are_not_loaded_again_and_another_batch_size_goes_on_from_there(tmp_path):
    def function(cfg, run):
        run.keep(model=nn.Linear(1, 1))
        for _ in run.epochs(1):
            batches = run.batches(DataLoader(Numbers(), cfg.batch, shuffle=True))
            lengths.append(len(batches))
            for number, _ in enumerate(batches, batches.start):
                if number == 2:
                    terminate()
            run.log(val_loss=0)

    loaded.clear()
    lengths = []
    once(tmp_path, "+batch=2", function=function, status=143)
    once(tmp_path, "+batch=1", "--resume", function=function)
    assert sorted(loaded) == list(range(SAMPLES)) and lengths == [7, 8]


def test_it_saves_only_between_updates_and_by_the_clock(tmp_path):
    with pytest.raises(Killed):
        once(tmp_path, function=app(LOADERS["list"], at=5, then=kill, accumulate=3, minutes=0))
    assert checkpoint(tmp_path)["run.batches"]["done"] == 3
    once(tmp_path, function=app(LOADERS["list"], at=3, accumulate=3, minutes=None), status=143)
    assert checkpoint(tmp_path)["run.batches"]["done"] == 6


def test_with_two_optimizers_it_waits_for_the_one_that_accumulates(tmp_path):
    def function(cfg, run):
        models = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
        often, seldom = (torch.optim.SGD(model.parameters()) for model in models)
        run.keep(models=models, often=often, seldom=seldom)
        for _ in run.epochs(1):
            terminate()
            for number in run.batches(range(9)):
                sum(model(torch.ones(1)) for model in models).backward()
                for optimizer in (often, seldom) if number % 4 == 3 else (often,):
                    optimizer.step(), optimizer.zero_grad()

    once(tmp_path, function=function, status=143)
    assert checkpoint(tmp_path)["run.batches"]["done"] == 4


def augmented_in_a_worker():
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(Numbers(augmented=True), BATCH, shuffle=True, **workers)


def signal_the_whole_group():
    then = functools.partial(os.killpg, 0, signal.SIGTERM)
    as_app(app(augmented_in_a_worker, at=7, then=then, accumulate=5))()


def test_workers_outlast_a_signal_to_the_whole_job_and_the_order_is_kept(tmp_path):
    process = start(["epochs=2", f"hydra.run.dir={tmp_path}/resumed"], tmp_path / "log", None, signal_the_whole_group)
    process.join(200)
    assert process.exitcode == 143, (tmp_path / "log").read_text()
    assert checkpoint(tmp_path / "resumed")["run.batches"]["done"] == 5
    for name in ("resumed", "unbroken"):
        once(tmp_path / name, "epochs=2", function=app(augmented_in_a_worker, accumulate=5))
    assert list(map(int, samples(tmp_path / "resumed"))) == list(map(int, samples(tmp_path / "unbroken")))


def test_a_stream_that_cannot_find_its_place_again_is_an_error(tmp_path):
    once(tmp_path, function=app(LOADERS["stream"], at=3), status=143)
    assert "workers 0 -> 1" in once(tmp_path, function=app(LOADERS["stream in a worker"]), status=1).err


def test_mistakes_and_the_progress_bar(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def function(cfg, run):
        run.keep(model=nn.Linear(1, 1))
        for _ in run.epochs(1):
            with pytest.raises(ConfigError, match="minutes=-1"):
                run.batches([1], minutes=-1)
            with pytest.raises(ConfigError, match="but got a function"):
                run.batches(kill)
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stderr", terminal := Terminal())
                assert list(itertools.islice(run.batches(range(9)), 2)) == [0, 1]
            assert "epoch 1/1" in terminal.getvalue() and "0/9" in terminal.getvalue()
            list(run.batches(range(9)))

    assert "once an epoch" in once(tmp_path, function=function, status=1).err


@pytest.mark.parametrize(
    "seed", [seed if seed in (0, 29) else pytest.param(seed, marks=pytest.mark.zoo) for seed in range(40)]
)
def test_any_app_that_is_stopped_anywhere_ends_as_the_unbroken_one(seed, tmp_path):
    draw = random.Random(seed)
    choices = [
        ["optimizer=sgd optimizer.lr=0.001", "optimizer=adamw", "optimizer=lamb", "optimizer=adamw clip=global_norm"],
        [
            "schedule=cosine schedule.warmup=2",
            "schedule=linear",
            "schedule=wsd",
            "schedule=plateau schedule.patience=1",
        ],
        ["", "+grouping.rules.late={match:'0.*',start:1ep,warmup:2}", "+grouping.rules.early={match:'3.*',stop:5}"],
        ["", "optimizer.ema_decay=0.5"],
        ["", "patience=1", "patience=2"],
        ["", "seed=null"],
    ]
    config = [word for options in choices for word in draw.choice(options).split()]
    loader, accumulate = LOADERS[draw.choice(list(LOADERS))], draw.choice([1, 2, 3])
    torch.manual_seed(seed)
    once(tmp_path / "unbroken", *config, function=app(loader, accumulate=accumulate))
    at = draw.randrange(len(samples(tmp_path / "unbroken")) // BATCH)
    torch.manual_seed(seed)
    if draw.random() < 0.5:
        once(tmp_path / "resumed", *config, function=app(loader, at, terminate, accumulate), status=143)
    else:
        with pytest.raises(Killed):
            once(tmp_path / "resumed", *config, function=app(loader, at, kill, accumulate, draw.choice([0, 30])))
    assert "Warning" not in once(tmp_path / "resumed", *config, function=app(loader, accumulate=accumulate)).out
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert result(tmp_path / "resumed")["val_loss"] == result(tmp_path / "unbroken")["val_loss"]
