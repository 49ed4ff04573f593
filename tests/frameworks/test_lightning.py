"""Lightning, under `run.fit` and `configure_optimizers`, against a module with a hand-built optimizer."""

from pathlib import Path
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from hydra.utils import instantiate
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import hydra_optim
from tests.commands import result, rows
from tests.frameworks.apps import (
    BATCH,
    TRAIN,
    Module,
    Net,
    Steps,
    by_hand,
    launch,
    loaders,
    make_lightning,
    under_lightning,
    val_loss,
)
from tests.helpers import EXACT, assert_same_weights, config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|pytorch_lightning|torch)")

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
OURS = "optimizer.lr=0.02", "grouping=layer_decay", "grouping.layer_decay=0.5", "schedule=linear"


class HandBuilt(Module):
    def configure_optimizers(self):
        optimizer, scheduler = by_hand(self.net, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def seeded_loaders():
    return loaders(generator=torch.Generator().manual_seed(3))


def trained_by_hand(data=loaders, **keys):
    torch.manual_seed(7)
    net = Net()
    make_lightning(**keys).fit(HandBuilt(net), *data())
    return net


@pytest.mark.parametrize(
    ("overrides", "keys", "hand_keys"),
    [
        ([], {}, {}),
        ([], {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1, "data": seeded_loaders}, {}),
        (["clip=global_norm", "clip.max_norm=0.1"], {"max_steps": 8}, {"gradient_clip_val": 0.1}),
        ([], {"precision": "bf16-mixed", "gradient_clip_val": 0.1}, {}),
    ],
)
def test_the_weights_are_those_of_a_hand_built_optimizer(overrides, keys, hand_keys):
    nets = []
    launch(under_lightning(nets, **keys), *overrides, "hydra.run.dir=run")
    is_rounded = "precision" in keys
    assert_same_weights(
        nets[0], trained_by_hand(**keys, **hand_keys), **({"rtol": 0, "atol": 2e-3} if is_rounded else CLOSE)
    )
    assert result(Path("run"))["eval_loss"] == pytest.approx(val_loss(nets[0]), rel=0.05 if is_rounded else 1e-5)


def test_the_other_package_and_a_module_that_returns_ours():
    class Other(Steps, pytorch_lightning.LightningModule):
        def configure_optimizers(self):
            return hydra_optim.configure_optimizers(self.cfg, self)

    def function(cfg, run):
        module = Other(Net())
        module.cfg = cfg
        train, val = loaders()
        run.fit(make_lightning(package=pytorch_lightning), model=module, train_dataloaders=train, val_dataloaders=val)
        assert_same_weights(module.net, oracle, **CLOSE)

    oracle = trained_by_hand()
    launch(function, "hydra.run.dir=run")


class Stream(IterableDataset):
    def __iter__(self):
        return (TRAIN[index] for index in torch.randperm(len(TRAIN)))


@pytest.mark.parametrize(
    "keys",
    [
        {"data": seeded_loaders, "val_check_interval": 2},
        {"data": lambda: loaders(num_workers=1), "accumulate_grad_batches": 2, "epochs": 6},
        {"data": lambda: (StatefulDataLoader(TRAIN, BATCH, shuffle=True), loaders()[1])},
        {"data": lambda: (DataLoader(Stream(), BATCH), loaders()[1]), "max_steps": 15},
        {"check_val_every_n_epoch": 3},
        {"max_steps": 15, "max_epochs": -1},
        {"max_steps": 16, "val_check_interval": 4, "check_val_every_n_epoch": None},
    ],
    ids=["generator", "workers", "stateful", "stream", "seldom", "max_steps", "steps_alone"],
)
@pytest.mark.zoo
def test_any_loader_resumes_in_the_middle_of_an_epoch(keys):
    keys, nets = dict(keys), []
    overrides = [f"epochs={keys.pop('epochs', 3)}"]
    overrides.append("grouping.layers=[net.stem,net.blocks.1,net.blocks.0]")  # a stream gives no example
    launch(under_lightning(nets, **keys), *overrides, "hydra.run.dir=unbroken")
    function = under_lightning(nets, {0: "sigterm", 3: "sigterm", 5: "sigterm", 7: "sigterm"}, **keys)
    for _ in range(4):
        launch(function, *overrides, "hydra.run.dir=run", status=143)
    launch(function, *overrides, "hydra.run.dir=run")
    assert_same_weights(*nets, **EXACT)
    assert rows(Path("run")) == rows(Path("unbroken"))


def test_the_users_checkpoints_hold_the_average_and_are_written_once():
    original, written = lightning.Trainer.save_checkpoint, []

    def counting(trainer, *arguments, **keys):
        written.append(trainer.global_step)
        original(trainer, *arguments, **keys)

    def function(cfg, run):
        saver = ModelCheckpoint(monitor="eval_loss", mode="max")  # so that its best isn't the last
        run.fit(trainer := make_lightning(callbacks=[saver]), module := Module(Net()), *loaders())
        assert Path(saver.best_model_path).parent == run.folder / "checkpoints"
        for path in (saver.best_model_path, run.best_checkpoint):
            validated = trainer.validate(module, loaders()[1], ckpt_path=path, verbose=False)
            assert validated[0]["eval_loss"] == pytest.approx(rows(run.folder)[0]["eval_loss"])

    with mock.patch.object(lightning.Trainer, "save_checkpoint", counting):
        launch(function, "optimizer.ema_decay=0.5", "hydra.run.dir=run", mode="max")
    assert written == [6, 12, 18]


def test_early_stopping_finishes_the_run():
    launch(under_lightning(callbacks=[EarlyStopping("eval_loss", 9, patience=1)]), "epochs=9", "hydra.run.dir=run")
    assert [result(Path("run"))[key] for key in ("status", "epochs", "updates")] == ["finished", 2, 12]


@pytest.mark.parametrize(
    ("overrides", "module", "keys", "data", "message"),
    [
        ([], HandBuilt, {}, 2, "HandBuilt.configure_optimizers makes an optimizer of its own"),
        (["--explain"], HandBuilt, {}, 2, "makes an optimizer of its own"),
        (["clip=norm"], Module, {"gradient_clip_val": 2}, 2, "Trainer(gradient_clip_val=2) and the config's clip"),
        (["schedule=constant"], Module, {"max_epochs": -1}, 2, "A run needs a length"),
        ([], Module, {"strategy": "ddp_spawn", "devices": 2}, 2, "Use strategy='ddp'"),
        ([], Module, {}, 1, "never validates"),
    ],
)
def test_mistakes_are_named_before_training(overrides, module, keys, data, message):
    def function(cfg, run):
        run.fit(make_lightning(**keys), module(Net(), {0: "kill"}), *loaders()[:data])

    assert message in launch(function, *overrides, "hydra.run.dir=run", metric="val_loss", status=1)


class Configured(Module):
    def __init__(self, cfg, **keys):
        super().__init__(Net(dropout=0))
        self.cfg, self.keys, self.seen = cfg, keys, []

    def on_train_batch_start(self, batch, _index):
        self.seen.append(batch["x"][0, 0].item())

    def configure_optimizers(self):
        return hydra_optim.configure_optimizers(self.cfg, self, **self.keys)


@pytest.mark.filterwarnings("ignore:(?s).*_execution_whitelist_")
def test_instantiated_nodes_build_what_their_configs_do():
    cfg = hydra_optim.compose(
        [*OURS, "clip=global_norm", "clip.max_norm=0.1", "+grouping.rules.fast={match:net.head,lr_mult:2}"]
    )
    modules = []
    for nodes in (cfg, {group: instantiate(node) for group, node in cfg.items()}):
        torch.manual_seed(0)
        modules.append(Configured(nodes))
        make_lightning(1).fit(modules[-1], *loaders())
    assert_same_weights(*modules, **EXACT)


def test_a_stateful_loader_goes_on_from_its_place():
    def fit(**keys):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
        make_lightning(1, callbacks=[saver]).fit(module := Configured(config()), StatefulDataLoader(TRAIN, 3), **keys)
        return module.seen

    assert fit()[3:] == fit(ckpt_path="saved/step=3.ckpt")


def test_a_checkpoint_from_before_the_move_is_adopted():
    class Before(Configured):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 9)]

    saver, data = ModelCheckpoint("saved", "{epoch}", save_top_k=-1), DataLoader(TRAIN, BATCH)
    make_lightning(2, callbacks=[saver]).fit(before := Before(None), data)
    after = Configured(config("optimizer.weight_decay=0", "schedule=constant"))
    after.keys["old_optimizer"] = torch.optim.AdamW(after.parameters())
    (trainer := make_lightning(2)).fit(after, data, ckpt_path="saved/epoch=0.ckpt")
    assert_same_weights(after, before, **CLOSE)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 12


def test_validating_an_earlier_checkpoint_inside_averaged_gives_its_average():
    class Averaging(Configured):
        def validation_step(self, batch):
            with self.trainer.optimizers[0].averaged():
                super().validation_step(batch)

    saver = ModelCheckpoint(monitor="eval_loss", mode="max")
    module = Averaging(config("optimizer.ema_decay=0.5", "optimizer.lr=0.02"))
    (trainer := make_lightning(callbacks=[saver])).fit(module, *loaders())
    assert "epoch=2" not in saver.best_model_path
    validated = trainer.validate(module, loaders()[1], ckpt_path="best", verbose=False)
    assert validated[0]["eval_loss"] == pytest.approx(float(saver.best_model_score))


@pytest.mark.filterwarnings("ignore:(?s).*_execution_whitelist_")
@pytest.mark.parametrize("flags", [[], ["--explain"]])
def test_our_optimizer_alone_beside_groups_that_go_unused_is_refused(flags):
    def function(cfg):
        instantiate(cfg.optimizer)(params=Net().parameters())

    said = launch(function, "clip=global_norm", *flags, "hydra.run.dir=run", status=1)
    assert "grouping and clip would be ignored" in said


def test_fit_outside_a_run_builds_ours_and_refuses_the_modules_own():
    trainer = make_lightning(1)
    hydra_optim.fit(config(*OURS), trainer, Module(Net()), *loaders())
    assert sorted({group["initial_lr"] for group in trainer.optimizers[0].param_groups}) == [0.0025, 0.005, 0.01, 0.02]
    with pytest.raises(hydra_optim.ConfigError, match=r"HandBuilt\.configure_optimizers makes an optimizer of its own"):
        hydra_optim.fit(config(*OURS), make_lightning(1), HandBuilt(Net()), *loaders())


@pytest.mark.parametrize("keys", [{"check_val_every_n_epoch": 2}, {"val_check_interval": 4, "min_epochs": 3}], ids=str)
def test_the_result_is_that_of_the_last_weights(keys):
    nets = []
    launch(under_lightning(nets, **keys), "hydra.run.dir=run")
    assert (
        result(Path("run"))["eval_loss"] == pytest.approx(val_loss(nets[0])) and rows(Path("run"))[-1]["update"] == 18
    )


def test_a_run_that_stops_early_is_ranked_by_its_best():
    launch(
        under_lightning(callbacks=[EarlyStopping("eval_loss", patience=1, mode="max")]), "hydra.run.dir=run", mode="max"
    )
    first, second = (row["eval_loss"] for row in rows(Path("run")) if "eval_loss" in row)
    assert result(Path("run"))["eval_loss"] == first > second


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (LearningRateFinder(), "LearningRateFinder and the config's optimizer.lr"),
        (ModelCheckpoint(monitor="eval_loss", mode="max"), "ModelCheckpoint(mode='max'), so it takes the best"),
    ],
)
def test_callbacks_that_contradict_the_run_are_named_before_training(callback, message):
    assert message in launch(under_lightning(events={0: "kill"}, callbacks=[callback]), "hydra.run.dir=run", status=1)


def test_checkpoints_go_to_the_job_though_a_validation_came_first():
    def function(cfg, run):
        trainer, module = make_lightning(1), Module(Net())
        trainer.validate(module, loaders()[1], verbose=False)
        run.fit(trainer, module, *loaders())

    launch(function, "hydra.run.dir=run")
    assert len(list(Path("run/checkpoints").glob("*.ckpt"))) == 1 and not Path("checkpoints").exists()


def test_a_checkpoint_with_an_average_resumes_without_a_run():
    def function(cfg, run):
        saver = ModelCheckpoint(filename="{epoch}", save_top_k=-1)
        run.fit(make_lightning(callbacks=[saver]), Module(unbroken), DataLoader(TRAIN, BATCH), loaders()[1])

    unbroken, resumed, trainer, average = Net(dropout=0), Net(dropout=0), make_lightning(), "optimizer.ema_decay=0.5"
    launch(function, average, "hydra.run.dir=run")
    path = "run/checkpoints/epoch=1.ckpt"
    hydra_optim.fit(config(*OURS, average), trainer, Module(resumed), DataLoader(TRAIN, BATCH), ckpt_path=path)
    with trainer.optimizers[0].averaged():
        assert_same_weights(resumed, unbroken, **EXACT)


def test_another_batch_size_is_refused_in_the_middle_of_an_epoch():
    launch(under_lightning(events={2: "sigterm"}), "hydra.run.dir=run", status=143)
    halved = under_lightning(data=lambda: (DataLoader(TRAIN, 2), loaders()[1]))
    assert "epoch of 6 batches, and an epoch now has 11" in launch(halved, "hydra.run.dir=run", status=1)
