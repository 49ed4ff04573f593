"""docs/moving.md runs as written, and prints what it shows."""

import copy
import shlex

import pytest
import torch

from hydra_optim.migration.command import main
from tests import manual
from tests.helpers import assert_same_weights, give_gradients

PAGE = "moving.md"
BLOCKS = manual.blocks(PAGE, "name")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.write_files(PAGE, tmp_path)


def test_the_command(capsys):
    command, output = BLOCKS["command"].split("\n", 1)
    main(shlex.split(command)[2:])
    assert capsys.readouterr().out == output


def test_the_resumed_run_equals_the_old_one_going_on(capsys):
    old = manual.run(PAGE, "old")
    old_model, old_optimizer, old_scheduler = old["model"], old["old_optimizer"], old["old_scheduler"]

    def update_as_timm_does(epoch, seed):
        old_scheduler.step(epoch)
        give_gradients(old_model, seed)
        torch.nn.utils.clip_grad_norm_(old_model.parameters(), 1.0)
        old_optimizer.step()

    for seed in range(3):
        update_as_timm_does(epoch=11, seed=seed)
    saved = {"epoch": 11, "state_dict": old_model.state_dict(), "optimizer": old_optimizer.state_dict()}
    torch.save(saved, "last.pth.tar")
    at_checkpoint = copy.deepcopy(old_model)

    new = manual.run(PAGE, "old", "load", "compare", "resume")
    assert capsys.readouterr().out == BLOCKS["same"]
    for seed in range(3, 6):
        update_as_timm_does(epoch=12, seed=seed)
        give_gradients(new["model"], seed)
        new["optimizer"].step()
        new["scheduler"].step()
    assert_same_weights(new["model"], old_model, rtol=1e-5, atol=1e-7)
    assert (new["model"].head.weight - at_checkpoint.head.weight).abs().mean() > 1e-4


def test_a_hand_written_builder(capsys):
    manual.run(PAGE, "by_hand")
    assert capsys.readouterr().out == BLOCKS["different"]


def test_transformers_trainer():
    pytest.importorskip("transformers")
    assert len(manual.run(PAGE, "trainer")["trainer"].optimizer.param_groups) == 2
