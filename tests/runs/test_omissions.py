"""Loops that train nothing, or train what no checkpoint holds; and loops that only look like those."""

import copy
import types

import pytest
import torch
from timm.optim import Lookahead
from torch import nn
from torch.optim.lr_scheduler import StepLR

import hydra_optim
from tests.commands import checkpoint
from tests.runs.apps import once

UPDATES = 20  # in an epoch


def app(prepare=lambda parts, run: None, *, dtype=torch.float32, epochs=3):
    """`prepare` may replace the parts of a right loop."""

    def function(cfg, run):
        model = nn.Linear(2, 1, dtype=dtype)
        optimizer, scheduler = run.build(model, total_steps=epochs * UPDATES)
        parts = types.SimpleNamespace(model=model, optimizers=[optimizer], scheduler=scheduler, each_epoch=lambda: None)
        prepare(parts, run)
        for _ in run.epochs(epochs):
            for _ in range(UPDATES):
                parts.model(torch.ones(2, dtype=dtype)).square().backward()
                for optimizer in parts.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                parts.scheduler.step()
            parts.each_epoch()
            run.log(val_loss=1.0)

    return function


def trains_a_copy(parts, run):
    parts.model = copy.deepcopy(parts.model)


def never_steps(parts, run):
    parts.optimizers = []


def keeps_its_old_optimizer(parts, run):
    parts.optimizers = [torch.optim.SGD(parts.model.parameters())]
    parts.scheduler = StepLR(parts.optimizers[0], 5)


def trains_a_second_layer(parts, run):
    parts.model = nn.Sequential(parts.model, nn.Linear(1, 1))
    parts.optimizers.append(torch.optim.SGD(parts.model[1].parameters()))


def has_its_own_scheduler(parts, run):
    parts.scheduler = StepLR(parts.optimizers[0], 5)


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (trains_a_copy, "hasn't changed a weight"),
        (never_steps, "hasn't changed a weight"),
        (keeps_its_old_optimizer, "trains with its own SGD"),
        (trains_a_second_layer, "trains 2 parameter(s) that no checkpoint holds"),
    ],
)
def test_an_omission_is_an_error_after_the_first_checkpoint(prepare, words, tmp_path):
    assert words in once(tmp_path, function=app(prepare), status=1).err
    assert checkpoint(tmp_path)["run"]["done"] == 1


def test_a_run_of_one_epoch_that_ignored_the_config_never_counts_as_finished(tmp_path):
    for _ in range(2):
        assert "hasn't changed" in once(tmp_path, function=app(keeps_its_old_optimizer, epochs=1), status=1).err


def test_a_scheduler_that_is_not_kept_is_an_error_before_training(tmp_path):
    assert "run.keep(own_scheduler=" in once(tmp_path, function=app(has_its_own_scheduler), status=1).err
    assert not (tmp_path / "last.pt").exists()


class Bundle:
    """An object of the app's own that saves others."""

    def __init__(self, *things):
        self.things = things

    def state_dict(self):
        return {"things": [thing.state_dict() for thing in self.things]}

    def load_state_dict(self, state):
        for thing, saved in zip(self.things, state["things"], strict=True):
            thing.load_state_dict(saved)


@pytest.mark.parametrize("bundled", [False, True])
def test_what_is_kept_is_fine_and_so_is_a_probe_that_lives_for_one_epoch(bundled, tmp_path):
    def probe():
        layer = nn.Linear(1, 1)
        layer(torch.ones(1)).backward()
        torch.optim.SGD(layer.parameters()).step()

    def prepare(parts, run):
        trains_a_second_layer(parts, run)
        has_its_own_scheduler(parts, run)
        parts.each_epoch = probe
        if bundled:
            run.keep(bundle=Bundle(parts.model[1], parts.scheduler))
        else:
            run.keep(own_optimizer=parts.optimizers[1], own_scheduler=parts.scheduler)

    assert "Warning" not in once(tmp_path, "schedule=constant", function=app(prepare)).out


def lookahead(params, lr=0.01):
    return Lookahead(torch.optim.Adam(params, lr=lr))


def test_an_optimizer_inside_ours_may_train_the_masters(tmp_path):
    def prepare(parts, run):
        optimizer, _ = hydra_optim.build({"optimizer": {"_target_": f"{__name__}.lookahead"}}, parts.model)
        parts.optimizers = [optimizer]

    once(tmp_path, function=app(prepare, dtype=torch.bfloat16), execution_whitelist=["tests.*"])


@pytest.mark.parametrize("is_kept", [True, False])
def test_training_outside_the_runs_loop_is_refused_early_unless_nothing_is_kept(is_kept, tmp_path):
    updates = []

    def function(cfg, run):
        model = nn.Linear(2, 1)
        optimizer, _ = run.build(model) if is_kept else hydra_optim.build(cfg, model)
        for update in range(50):
            model(torch.ones(2)).square().backward()
            optimizer.step()
            updates.append(update)
        run.log(val_loss=1.0)

    outcome = once(tmp_path, "schedule=constant", function=function, status=int(is_kept))
    assert (len(updates), "nothing would be saved" in outcome.err) == ((20, True) if is_kept else (50, False))


def test_an_average_that_would_still_be_the_starting_weights_is_refused(tmp_path):
    assert "ema_warmup=true" in once(tmp_path, "optimizer.ema_decay=0.999", function=app(), status=1).err
    once(tmp_path / "warm", "optimizer.ema_decay=0.999", "optimizer.ema_warmup=true", function=app())
