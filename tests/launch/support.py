"""The smallest app on `hydra_optim.main`, with a config of the test's own."""

from pathlib import Path

import torch

import hydra_optim
from tests.commands import call_function

CONF = Path(__file__).with_name("conf")


def conf_with(folder, text):
    (folder / "conf").mkdir(exist_ok=True)
    (folder / "conf" / "config.yaml").write_text((CONF / "config.yaml").read_text() + text)
    return folder / "conf"


def train(cfg, run):
    model = torch.nn.Linear(2, 1)
    optimizer, scheduler = run.build(model, total_steps=cfg.epochs)
    for _ in run.epochs(cfg.epochs):
        model(torch.ones(2)).square().backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        run.log(val_loss=model(torch.ones(2)).square())


def as_app(function=train, conf=CONF, **keys):
    return hydra_optim.main(str(conf), "config", metric="val_loss", mode="min", seed="seed", **keys)(function)


def launch(*arguments, status=0, **keys):
    """Gives all that the app printed."""
    outcome = call_function(as_app(**keys), "app.py", *arguments)
    assert outcome.status == status, outcome.out + outcome.err
    return outcome.out + outcome.err
