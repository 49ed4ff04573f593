"""One small problem under both frameworks, as apps on `run.fit` and with a hand-built optimizer."""

import signal
from contextlib import suppress
from pathlib import Path

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import hydra_optim
from tests.commands import call_function

CONF = Path(__file__).with_name("conf")
SAMPLES, BATCH = 22, 4  # 6 batches an epoch, and the last is short


class Killed(BaseException):
    """As `kill -9`: nothing is saved, and no status is written."""


class Net(nn.Module):
    """The blocks are declared against the order in which they run, so only the data flow gives their levels."""

    def __init__(self, dropout=0.1, width=6):
        super().__init__()
        self.head = nn.Linear(width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)) for _ in range(2)
        )
        self.stem, self.dropout = nn.Linear(3, width), nn.Dropout(dropout)

    def forward(self, x, labels):
        hidden = self.stem(x)
        for block in reversed(self.blocks):
            hidden = hidden + self.dropout(block(hidden))
        return {"loss": nn.functional.mse_loss(self.head(hidden).squeeze(-1), labels)}


def samples(count, seed):
    points = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return [{"x": point, "labels": point.sum().sin()} for point in points]


TRAIN, VAL = samples(SAMPLES, 0), samples(8, 1)


def val_loss(net):
    with torch.no_grad():
        return float(net.eval()(**torch.utils.data.default_collate(VAL))["loss"])


def by_hand(net, total):
    """What conf/config.yaml describes: AdamW with layer decay 0.5, and a straight line to 0."""
    depths = {"head": 0, "blocks.0": 1, "blocks.1": 2, "stem": 3}
    groups = [
        {"params": [value], "lr": 0.02 * 0.5**depth, "weight_decay": 0.05 * (value.ndim > 1)}
        for part, depth in depths.items()
        for value in net.get_submodule(part).parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / total)


def act(event):
    if event == "kill":
        raise Killed
    if event == "sigterm":
        signal.raise_signal(signal.SIGTERM)


class TrainerEvents(transformers.TrainerCallback):
    def __init__(self, events):
        self.events = events

    def on_step_begin(self, args, state, control, **_):
        act(self.events.pop(state.global_step, None))


def make_trainer(
    net, epochs=3, *, events=None, callbacks=(), kind=transformers.Trainer, optimizers=(None, None), **keys
):
    keys = {"eval_strategy": "epoch", "per_device_train_batch_size": BATCH, "seed": 7, **keys}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", num_train_epochs=epochs, **{**quiet, **keys})
    callbacks = [TrainerEvents({} if events is None else events), *callbacks]
    return kind(net, arguments, train_dataset=TRAIN, eval_dataset=VAL, callbacks=callbacks, optimizers=optimizers)


class Steps:
    """A LightningModule's own part, for either of Lightning's packages."""

    def __init__(self, net, events=None):
        super().__init__()
        self.net, self.events = net, {} if events is None else events

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def on_train_batch_start(self, *_):
        act(self.events.pop(self.global_step, None))

    def validation_step(self, batch):
        self.log("eval_loss", self.net(**batch)["loss"], batch_size=len(batch["x"]))


class Module(Steps, lightning.LightningModule):
    pass


def make_lightning(epochs=3, package=lightning, **keys):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return package.Trainer(**{"max_epochs": epochs, **quiet, **keys})


def loaders(**keys):
    return DataLoader(TRAIN, BATCH, shuffle=True, **keys), DataLoader(VAL, 4)


def under_trainer(nets=None, events=None, **keys):
    """An app. It adds its trained model to `nets`. `events` maps an update to what happens before it, once."""

    def function(cfg, run):
        net = Net()
        run.fit(make_trainer(net, cfg.epochs, events=events, **keys))
        if nets is not None:
            nets.append(net)

    return function


def under_lightning(nets=None, events=None, data=loaders, **keys):
    """As `under_trainer`."""

    def function(cfg, run):
        net = Net()
        run.fit(make_lightning(cfg.epochs, **keys), Module(net, events), *data())
        if nets is not None:
            nets.append(net)

    return function


APPS = {"trainer": under_trainer, "lightning": under_lightning}


def as_app(function, metric="eval_loss", mode="min"):
    return hydra_optim.main(str(CONF), "config", metric=metric, mode=mode, seed="seed")(function)


def launch(function, *arguments, status=0, **keys):
    """Gives all that the app printed, or None if it was killed."""
    with suppress(Killed):
        outcome = call_function(as_app(function, **keys), "app.py", *arguments)
        assert outcome.status == status, outcome.out + outcome.err
        return outcome.out + outcome.err
    return None
