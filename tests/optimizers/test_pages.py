"""The examples on the optimizer's pages of the manual."""

import torch
from timm.utils import ModelEmaV3
from torch import nn

from tests import manual


def test_the_step_is_the_loop_written_with_torchs_and_timms_tools():
    torch.manual_seed(0)
    made = manual.run("step.md", "step")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 1))
    groups = [{"params": [p], "weight_decay": 0.05 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, average = torch.optim.AdamW(groups), ModelEmaV3(model, decay=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for _ in range(20):
        model(made["inputs"]).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad(), scheduler.step(), average.update(model)
    torch.testing.assert_close(made["model"].state_dict(), model.state_dict())
    torch.testing.assert_close(made["optimizer"].grad_norm.float(), norm)
    torch.testing.assert_close(torch.tensor(made["averaged_loss"]), average.module(made["inputs"]).square().mean())


def test_resuming_and_adopting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for names, position in ((["resume"], 1), (["resume", "adopt"], 0)):
        made = manual.run("optimizer-state.md", *names)
        assert made["optimizer"].state[made["model"].weight]["step"] == 1
        assert made["scheduler"].last_epoch == position


def test_small_state(capsys):
    made = manual.run("step.md", "small_state")
    assert capsys.readouterr().out.splitlines()[-1].startswith("Optimizer state: ")
    made["model"](torch.ones(256, dtype=torch.bfloat16)).sum().backward()
    made["optimizer"].step()
    assert made["optimizer"].state[made["model"][1].weight]["exp_avg/codes"].dtype == torch.int8
