"""docs/frameworks.md, run as it stands, against plain loops that share none of our code."""

import copy
import csv

import lightning
import pytest
import timm.optim
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from tests import manual
from tests.helpers import EXACT, assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")


@pytest.fixture(autouse=True)
def on_the_cpu_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    torch.manual_seed(0)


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
def test_the_templates_partials():
    twin = copy.deepcopy(module := manual.run("frameworks.md", "lightning", "template")["module"])
    fit(module)
    losses = [lambda batch=batch: twin.training_step(batch) for batch in batches() * 3]
    plain_loop(twin, timm.optim.Lamb(twin.parameters()), [1 - t / 12 for t in range(12)], losses, clip=False)
    torch.testing.assert_close(module.net(batches()[0][0]), twin.net(batches()[0][0]), rtol=1e-3, atol=1e-4)


def bert_optimizer(model):
    """Layer decay for this one model, by hand."""
    groups = []
    for name, p in model.named_parameters():
        level = 0 if "embeddings" in name else int(name.split(".")[3]) + 1 if ".layer." in name else 7
        groups.append({"params": [p], "lr": 5e-4 * 0.75 ** (7 - level), "weight_decay": 0.05 * (p.ndim > 1)})
    return torch.optim.AdamW(groups, fused=True)


@pytest.mark.parametrize("block", ["trainer", "accelerate"])
def test_fine_tuning_a_pretrained_bert(block):
    made = manual.run("frameworks.md", "data")
    model, seen = made["model"], []
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    twin = copy.deepcopy(model).eval()
    model.register_forward_pre_hook(lambda _, args, keys: seen.append(keys), with_kwargs=True)
    exec(manual.blocks("frameworks.md", "name")[block], made)

    plain_loop(
        twin,
        bert_optimizer(twin),
        [1 - t / 8 for t in range(8)],
        [lambda b=b: twin(**b).loss for b in seen[:8]],
    )
    batch = transformers.DataCollatorWithPadding(made["tokenizer"])(made["data"])
    logits = model.cpu().eval()(**batch).logits
    torch.testing.assert_close(logits, twin(**batch).logits, rtol=1e-3, atol=1e-4)
    assert torch.equal(logits.argmax(1), batch["labels"])
    if block == "trainer":
        logged = [row["learning_rate"] for row in made["trainer"].state.log_history[:8]]
        assert logged == pytest.approx([5e-4 * (1 - t / 8) for t in range(8)])
        fresh = manual.run("frameworks.md", "data")["model"]
        optimizers = made["hydra_optim"].build(made["cfg"], fresh, total_steps=8, steps_per_epoch=2)
        again = transformers.Trainer(
            fresh,
            made["args"],
            train_dataset=made["data"],
            processing_class=made["tokenizer"],
            optimizers=optimizers,
        )
        again.train(resume_from_checkpoint=True)
        assert optimizers[1].last_epoch == optimizers[0].state[fresh.classifier.weight]["step"] == 8
