"""`build` and `configure_optimizers` under the frameworks, against plain loops that share none of our code."""

import contextlib
import copy
import csv
import itertools
import os

import accelerate
import lightning
import pytest
import timm.optim
import torch
import transformers
from hydra.utils import instantiate
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import hydra_optim
from hydra_optim import ConfigError
from tests import manual
from tests.helpers import EXACT, assert_same_weights, config
from tests.stages.models import (
    AVERAGED,
    OVERRIDES,
    PER_EPOCH,
    TOTAL,
    Net,
    average_by_hand,
    batch,
    floats_of,
    loss_of,
    train,
    train_by_hand,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")


@pytest.fixture(autouse=True)
def seeded_and_on_loopback(on_the_cpu_in_an_empty_folder):
    torch.manual_seed(0)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # conftest.py puts the environment back


def batches():
    draw = torch.Generator().manual_seed(0)
    return [(torch.randn(4, 3, 16, 16, generator=draw), torch.arange(4)) for _ in range(4)]


def fit(module, ckpt_path=None, **keys):
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    quiet = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
        "log_every_n_steps": 1,
    }
    trainer = lightning.Trainer(
        max_epochs=3, logger=CSVLogger("logs"), callbacks=[LearningRateMonitor(), saver], **quiet, **keys
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches(), batch_size=None), ckpt_path=ckpt_path)
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        return list({row["step"]: row for row in csv.DictReader(file)}.values())


def plain_loop(model, optimizer, factors, losses, clip=True):
    peaks = [group["lr"] * group.get("lr_scale", 1) for group in optimizer.param_groups]
    for factor, loss in zip(factors, losses, strict=True):
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * factor
        loss().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()


def test_lightning_rates_and_updates():
    made = manual.run("frameworks.md", "lightning")
    twin = copy.deepcopy(module := made["Classifier"](made["cfg"]))
    logged = fit(module, accumulate_grad_batches=2)
    factors = [0.01, 0.505, 1, 0.853553, 0.5, 0.146447]
    assert [float(row["lr-Optimizer/head"]) for row in logged] == pytest.approx([1e-3 * f for f in factors], rel=1e-5)
    assert float(logged[2]["lr-Optimizer/stem"]) == pytest.approx(1e-3 * 0.75**3)
    pairs = [batches()[:2], batches()[2:]] * 3
    optimizer = timm.optim.create_optimizer_v2(twin.net, "adamw", lr=1e-3, weight_decay=0.05, layer_decay=0.75)
    plain_loop(twin, optimizer, factors, [lambda pair=pair: sum(map(twin.training_step, pair)) / 2 for pair in pairs])
    torch.testing.assert_close(module.net(batches()[0][0]), twin.net(batches()[0][0]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_lightning_resumes_exactly_in_any_precision(precision):
    def keys():
        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        return {"plugins": scaled} if precision == "16-mixed" else {"precision": precision}

    made = manual.run("frameworks.md", "lightning")
    unbroken, resumed = (made["Classifier"](made["cfg"]) for _ in range(2))
    before = unbroken.training_step(batches()[0])
    fit(unbroken, **keys()), fit(resumed, "saved/epoch=0.ckpt", **keys())
    assert_same_weights(unbroken, resumed, **EXACT)
    assert unbroken.float().training_step(batches()[0]) < before


@pytest.mark.filterwarnings("ignore:(?s).*_execution_whitelist_")
def test_partials_of_an_optimizer_and_a_schedule():
    class Templated(manual.run("frameworks.md", "lightning")["Classifier"]):
        def configure_optimizers(self):
            optimizer = instantiate(nodes.optimizer)(params=self.trainer.model.parameters())
            scheduler = instantiate(nodes.schedule)(optimizer, total_steps=self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    nodes = hydra_optim.compose(["optimizer=lamb", "schedule=linear"])
    twin = copy.deepcopy(module := Templated(None))
    fit(module)
    losses = [lambda one=one: twin.training_step(one) for one in batches() * 3]
    plain_loop(twin, timm.optim.Lamb(twin.parameters()), [1 - t / 12 for t in range(12)], losses, clip=False)
    torch.testing.assert_close(module.net(batches()[0][0]), twin.net(batches()[0][0]), rtol=1e-3, atol=1e-4)


def bert_optimizer(model):
    """Layer decay for this one model, by hand."""
    groups = []
    for name, p in model.named_parameters():
        level = 0 if "embeddings" in name else int(name.split(".")[3]) + 1 if ".layer." in name else 7
        groups.append({"params": [p], "lr": 5e-4 * 0.75 ** (7 - level), "weight_decay": 0.05 * (p.ndim > 1)})
    return torch.optim.AdamW(groups, fused=True)


@pytest.mark.zoo
def test_fine_tuning_a_pretrained_bert():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, **no_dropout)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["a fine film", "a dull film", "a great book", "a boring book"] * 2
    data = [{**tokenizer(text), "labels": at % 2} for at, text in enumerate(texts)]
    twin, seen = copy.deepcopy(model).eval(), []
    model.register_forward_pre_hook(lambda _, args, keys: seen.append(keys), with_kwargs=True)

    keys = {"num_train_epochs": 4, "per_device_train_batch_size": 4, "logging_steps": 1, "save_strategy": "no"}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments("out", **keys), train_dataset=data, processing_class=tokenizer
    )
    cfg = config("optimizer.lr=5e-4", "grouping=layer_decay", "schedule=linear", "clip=global_norm")
    hydra_optim.configure_trainer(cfg, trainer)
    trainer.train()

    losses = [lambda batch=batch: twin(**batch).loss for batch in seen[-8:]]
    plain_loop(twin, bert_optimizer(twin), [1 - t / 8 for t in range(8)], losses)
    inputs = transformers.DataCollatorWithPadding(tokenizer)(data)
    logits = model.cpu().eval()(**inputs).logits
    torch.testing.assert_close(logits, twin(**inputs).logits, rtol=1e-3, atol=1e-4)
    assert torch.equal(logits.argmax(1), inputs["labels"])
    logged = [row["learning_rate"] for row in trainer.state.log_history[:8]]
    assert logged == pytest.approx([5e-4 * (1 - t / 8) for t in range(8)])


# The rest uses a tiny model, on which stages have a hand-written loop to equal.

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
LENGTHS = {"total_steps": TOTAL, "steps_per_epoch": PER_EPOCH}
PLATEAU = "optimizer.lr=0.01", "schedule=plateau", "schedule.patience=0", "schedule.factor=0.5"


class Small(lightning.LightningModule):
    """Its validation loss never improves."""

    def __init__(self, cfg, **keys):
        super().__init__()
        self.cfg, self.keys, self.net, self.lrs = cfg, keys, Net(), []

    def training_step(self, _batch):
        self.lrs.append(self.optimizers().param_groups[0]["lr"])
        self.log("flat", 1.0, batch_size=1)
        return loss_of(self.net, self.global_step)

    def validation_step(self, _batch):
        self.net(batch(0)[0])
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return hydra_optim.configure_optimizers(self.cfg, self, model=self.net, **self.keys)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10**9))


def fit_small(module, data=range(PER_EPOCH), *, validate=True, ckpt_path=None, **keys):
    keys = {"max_epochs": 3, "enable_checkpointing": "callbacks" in keys, **keys}
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False, **keys
    )
    validation = torch.utils.data.DataLoader([0]) if validate else None
    trainer.fit(module, torch.utils.data.DataLoader(data), validation, ckpt_path=ckpt_path)
    return module


@pytest.mark.parametrize(
    ("data", "keys", "total", "per_epoch"),
    [
        (range(5), {"max_steps": 20, "max_epochs": 10}, 20, 5),
        (range(5), {"max_steps": 7, "max_epochs": -1}, 7, 5),
        (range(9), {"accumulate_grad_batches": 2, "limit_train_batches": 5}, 9, 3),
        (Endless(), {"max_steps": 6}, 6, None),
    ],
)
def test_lightning_lengths(data, keys, total, per_epoch):
    cfg = config("schedule=linear")
    cfg["schedule"].update(warmup="1ep" if per_epoch else 2, warmup_lr=0)
    warmup = per_epoch or 2
    expected = [1e-3 * min(t / warmup, (total - t) / (total - warmup)) for t in range(total)]
    lrs = fit_small(Small(cfg), data, **keys).lrs
    assert [lr for lr, _ in itertools.groupby(lrs)] == pytest.approx(expected)  # accumulation repeats each


def test_lightning_gives_the_batch_size():
    cfg = config("schedule=constant", "optimizer.base_batch_size=1", "optimizer.batch_scaling=linear")
    assert fit_small(Small(cfg), max_epochs=1, accumulate_grad_batches=4).lrs == [4e-3] * 4


def assert_equals_the_loop(model, optimizer):
    assert_same_weights(model, train_by_hand(Net()), **CLOSE)
    with optimizer.averaged():
        torch.testing.assert_close(floats_of(model), average_by_hand(Net()), **CLOSE)


def assert_same_run(model, optimizer, other_model, other_optimizer):
    assert_same_weights(model, other_model, **EXACT)
    with optimizer.averaged(), other_optimizer.averaged():
        assert_same_weights(model, other_model, **EXACT)


def test_lightning_stages_and_average_equal_the_loop_and_resume_exactly():
    class Averaging(Small):
        def on_validation_epoch_start(self):
            self.averaging = contextlib.ExitStack()
            self.averaging.enter_context(self.trainer.optimizers[0].averaged())

        def on_validation_epoch_end(self):
            self.averaging.close()

        def validation_step(self, _batch):
            self.validated = floats_of(self.net)

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)
    unbroken = fit_small(Averaging(config(*AVERAGED)), callbacks=[saver])
    assert_equals_the_loop(unbroken.net, *unbroken.trainer.optimizers)
    torch.testing.assert_close(unbroken.validated, average_by_hand(Net()), **CLOSE)
    for epoch in (0, 1):  # at the transition, and after it
        resumed = fit_small(Averaging(config(*AVERAGED)), ckpt_path=f"saved/epoch={epoch}.ckpt")
        assert_same_run(resumed, *resumed.trainer.optimizers, unbroken, *unbroken.trainer.optimizers)


@pytest.mark.parametrize("validate", [True, False])
def test_lightning_plateau_warms_up_falls_and_resumes(validate):
    def make():
        return Small(
            config(*PLATEAU, "schedule.warmup=2", "schedule.warmup_lr=0"), monitor="val_loss" if validate else "flat"
        )

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    lrs = fit_small(make(), validate=validate, callbacks=[saver]).lrs
    assert lrs == pytest.approx([0, 0.005] + [0.01] * 6 + [0.005] * 4)
    assert fit_small(make(), validate=validate, ckpt_path="saved/epoch=1.ckpt").lrs == lrs[8:]


def test_plateau_that_is_returned_to_lightning_by_hand_falls_or_is_refused():
    def returning(**keys):
        class ByHand(Small):
            def configure_optimizers(self):
                optimizer, scheduler = hydra_optim.build(self.cfg, self)
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **keys}}

            def on_train_epoch_end(self):
                if "monitor" not in keys:
                    self.lr_schedulers().step(metric=1.0)

        return ByHand(config(*PLATEAU))

    for keys in ({"monitor": "val_loss", "reduce_on_plateau": True}, {"interval": "step"}):
        assert fit_small(returning(**keys)).lrs == pytest.approx([0.01] * 8 + [0.005] * 4)
    with pytest.raises(ConfigError, match="once an epoch, but without a metric"):
        fit_small(returning(monitor="val_loss"))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_find_unused_parameters_true"])
def test_lightning_tells_ddp_what_is_frozen(strategy, one_rank):
    class Whole(Small):
        def configure_optimizers(self):
            return hydra_optim.configure_optimizers(self.cfg, self)

    cfg = config(*OVERRIDES)
    cfg["grouping"].update(freeze=["net.stem"], rules={"late": {"match": "net.blocks", "start": 4}})
    module = fit_small(Whole(cfg), strategy=strategy, devices=1)
    spans = {"stem": (0, 0, 0), "blocks": (4, TOTAL, 0), "head": (0, TOTAL, 0)}
    assert_same_weights(module.net, train_by_hand(Net(), spans), **CLOSE)


def test_lightning_mistakes_are_named():
    with pytest.raises(ConfigError, match=r"watches 'val_los'.*Did you mean val_loss"):
        fit_small(Small(config(*PLATEAU), monitor="val_los"))
    with pytest.raises(ConfigError, match="GradientAccumulationScheduler"):
        fit_small(Small(config()), callbacks=[GradientAccumulationScheduler({1: 2})])
    with pytest.raises(ConfigError, match="has none yet"):
        Small(config()).configure_optimizers()
    with pytest.raises(ConfigError, match="needs a LightningModule, but got a Net"):
        hydra_optim.configure_optimizers(config(), Net())


class ForTrainer(Net):
    """Update t trains on `batch(t)`, whatever the Trainer's sampler draws. Its validation loss never improves."""

    first_update = 0

    def forward(self, x, labels=None):
        if labels is None:
            return super().forward(x)
        if not self.training:
            return {"loss": torch.ones(())}
        self.first_update += 1
        return {"loss": loss_of(self, self.first_update - 1)}


def run_trainer(cfg, *, resume=None, callbacks=None, **keys):
    model = ForTrainer()
    model.first_update = resume or 0
    data = [{"x": torch.zeros(4), "labels": 0}] * PER_EPOCH
    args = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, max_grad_norm=0, report_to="none", disable_tqdm=True, use_cpu=True, **keys
    )
    optimizers = hydra_optim.build(cfg, model, **LENGTHS)
    trainer = transformers.Trainer(
        model, args, train_dataset=data, eval_dataset=data[:1], optimizers=optimizers, callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=resume and f"out/checkpoint-{resume}")
    return model, optimizers[0]


def test_trainer_stages_and_average_equal_the_loop_and_resume_exactly():
    unbroken = run_trainer(config(*AVERAGED), save_steps=2)
    assert_equals_the_loop(*unbroken)
    for update in (2, 4, 10):
        assert_same_run(*run_trainer(config(*AVERAGED), resume=update, save_strategy="no"), *unbroken)


def test_plateau_under_the_trainer_falls_or_is_refused_at_the_start():
    keys = {"eval_strategy": "epoch", "metric_for_best_model": "loss", "save_strategy": "no"}
    with_warmup = config(*PLATEAU, "schedule.warmup=2", "schedule.warmup_lr=0")
    with pytest.raises(ConfigError, match="has had no metric in 8 of"):
        run_trainer(with_warmup, **keys)

    class ReportToPlateau(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, lr_scheduler, **kwargs):
            lr_scheduler.step(metric=metrics["eval_loss"])

    optimizer = run_trainer(with_warmup, callbacks=[ReportToPlateau()], **keys)[1]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.0025)


def test_the_accelerate_example_ends_at_the_floor_when_it_accumulates():
    code = manual.blocks("frameworks.md", "name")["accelerate"].replace("accumulation_steps=1", "accumulation_steps=2")
    sizes = {"vocab_size": 4, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=2, **sizes))
    data = [{"input_ids": [1, 2], "labels": 0}] * 12  # three batches: the last update of an epoch has only one
    loader = torch.utils.data.DataLoader(data, 4, collate_fn=transformers.default_data_collator)
    exec(code, made := {"model": model, "loader": loader})
    assert (made["scheduler"].state_dict()["last_epoch"], made["scheduler"].get_last_lr()[0]) == (8, 0)


def test_accelerate_stages_and_average_equal_the_loop_and_resume_exactly():
    def start():
        accelerator, model = accelerate.Accelerator(step_scheduler_with_optimizer=False), Net()
        return accelerator, accelerator.prepare(model, *hydra_optim.build(config(*AVERAGED), model, **LENGTHS))

    (first, unbroken), (second, resumed) = start(), start()
    train(*unbroken, range(5))
    first.save_state("saved"), second.load_state("saved")
    train(*unbroken, range(5, TOTAL)), train(*resumed, range(5, TOTAL))
    assert_equals_the_loop(unbroken[0], unbroken[1].optimizer)
    assert_same_run(resumed[0], resumed[1].optimizer, unbroken[0], unbroken[1].optimizer)
