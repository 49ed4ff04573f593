"""docs/library.md and docs/extending.md, run as they stand."""

import functools
import os
import re
import runpy
import warnings

import pytest
import timm.optim
import torch

import hydra_optim
from hydra_optim import ConfigError
from tests import manual
from tests.commands import start
from tests.helpers import EXACT, advance, assert_same_weights, config, net, settings, vit_tiny


def run_script(folder, script):
    os.chdir(folder)
    warnings.simplefilter("error", UserWarning)
    runpy.run_path(script, run_name="__main__")


@pytest.fixture
def project(tmp_path):
    """Runs a script of the page in a new process, where nothing is registered yet, and gives what it printed."""
    manual.write_files("library.md", tmp_path)

    def run(script, *arguments):
        process = start(arguments, tmp_path / "log", program=functools.partial(run_script, tmp_path, script))
        process.join()
        assert process.exitcode == 0, (tmp_path / "log").read_text()
        return (tmp_path / "log").read_text()

    return run


def rates(said):
    return [float(rate) for rate in re.findall(r"rate (\S+)", said)]


def test_a_sweep_over_our_recipes_and_the_users(project):
    assert rates(project("app.py", "-m", "recipe=none,ours")) == pytest.approx([1e-3, 5e-4, 1e-5, 5e-6])


def test_help_lists_our_groups_and_the_users_options_but_not_the_trainers(project):
    said = project("app.py", "--help")
    assert re.search(r"^optimizer: adafactor, .*gentle", said, re.M) and re.search("^recipe: .*ours", said, re.M)
    assert not re.search("^(model|data)", said, re.M)
    assert "model: vit\n" in project("app.py", "+model=vit", "--cfg", "job")


def test_an_app_that_does_not_register_is_unchanged(project, tmp_path):
    app = (tmp_path / "app.py").read_text().replace("hydra_optim.register()", "pass")
    (tmp_path / "plain.py").write_text(app.replace('"conf"', '"other"'))
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.yaml").write_text("optimizer: adam\n")
    assert project("plain.py", "optimizer=mine", "--cfg", "job").strip() == "optimizer: mine"


def test_two_optimizers(project):
    assert rates(project("gan.py", "optimizer@discriminator.optimizer=lion")) == pytest.approx([1.8e-4, 1e-4])


def test_the_notebook(capsys):
    made = manual.run("library.md", "notebook")
    assert made["plan"]._repr_html_().count("<tr>") == 1 + len(made["optimizer"].param_groups)
    assert "rate 1.1879e-05, weight decay 0" in capsys.readouterr().out
    assert made["optimizer"].param_groups[0]["lr"] == pytest.approx(5e-6)


@pytest.mark.filterwarnings("ignore:(?s).*_execution_whitelist_")
def test_each_node_alone():
    made = manual.run("library.md", "nodes")
    advance(made["model"], made["optimizer"], made["scheduler"], range(50))
    assert settings(made["optimizer"])["bias"] == (pytest.approx(5.359e-4, rel=1e-4), 0)
    assert made["optimizer"].grad_norm > 1


def test_a_users_own_targets(tmp_path, monkeypatch):
    manual.write_files("extending.md", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYDRA_OPTIM_ALLOW", "mine.*")
    made = manual.run("extending.md", "own")
    model = made["model"]
    before = [p.detach().clone() for p in model.parameters()]
    for _ in range(4):
        model(torch.ones(8)).sum().backward()
        made["optimizer"].step(), made["scheduler"].step()
    torch.testing.assert_close([model.weight, model.bias], [before[0] - 0.3, before[1] - 0.9])
    assert torch.cat([p.grad.flatten() for p in model.parameters()]).norm() == pytest.approx(1)
    assert "rate 0.3" in hydra_optim.plan(made["cfg"], model).explain("bias")


def test_torchs_own_optimizer_gets_our_groups_and_masters():
    cfg = {
        **config("schedule=constant"),
        "optimizer": {"_target_": "torch.optim.Adagrad", "weight_decay": 0.1},
    }
    ours, theirs = net(dtype=torch.bfloat16), net(dtype=torch.bfloat16).float()
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters()]
    advance(ours, *hydra_optim.build(cfg, ours), range(5))
    advance(theirs, torch.optim.Adagrad(groups), None, range(5))
    assert_same_weights(ours, theirs.bfloat16(), **EXACT)


def timms_groups(model, lr, weight_decay):
    return timm.optim.param_groups_layer_decay(model, weight_decay)


def test_an_lr_scale_is_applied_once():
    cfg = {**config("schedule=constant"), "grouping": {"_target_": "tests.test_own_app.timms_groups"}}
    optimizer, _ = hydra_optim.build(cfg, vit_tiny())
    assert settings(optimizer)["cls_token"][0] == pytest.approx(2.3757e-5, rel=1e-4)
    assert not any("lr_scale" in group for group in optimizer.param_groups)


def forgetful(model, lr, weight_decay):
    return [{"params": list(model.parameters())[1:]}]


def test_a_sparse_optimizer_keeps_its_sparse_gradients():
    model = torch.nn.Embedding(4, 2, sparse=True)
    before = model.weight.detach().clone()
    optimizer, _ = hydra_optim.build({"optimizer": {"_target_": "torch.optim.SparseAdam"}}, model)
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert (model.weight != before).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("group", "node", "message"),
    [
        ("grouping", {"_target_": "tests.test_own_app.forgetful"}, "left out 0.weight"),
        ("optimizer", {"_target_": "torch.optim.Adam", "wieght_decay": 0}, "Did you mean weight_decay"),
        ("optimizer", {"_target_": "torch.optim.Adam", "lr": -1}, "optimizer.lr=-1"),
        ("optimizer", {"_target_": "torch.optim.SGD", "nesterov": True}, "Nesterov"),
        ("optimizer", {"_target_": "torch.optim.Adamm"}, "can't be imported"),
        ("optimizer", {"_target_": "torch.optim.LBFGS"}, "many times a step"),
        ("schedule", {"_target_": "torch.optim.lr_scheduler.StepLR"}, "step_size"),
        ("schedule", {"_target_": "hydra_optim.optimizers.options.sgd"}, "an option of optimizer"),
    ],
)
def test_own_targets_that_are_wrong(group, node, message):
    with pytest.raises(ConfigError, match=message):
        hydra_optim.build({**config(), group: node}, net(), total_steps=5)
