import json
import math
import os
import pty
from contextlib import closing

import pytest
import torch

from hydra_optim.config.reader import GROUPS
from tests.commands import (
    ROOT,
    TINY,
    TRAIN,
    assert_same_run,
    call,
    checkpoint,
    python,
    result,
    rows,
    start,
    train,
    wait_until,
    write_images,
)

PLAIN = [*TINY, "+model.dropout=0", "optimizer=sgd"]


def test_the_main_job(tmp_path):
    overrides = ["optimizer=adamw", "grouping=swin_layer_decay", "schedule=poly"]
    outcome = train(tmp_path, *overrides)
    found = result(tmp_path)
    assert found["status"] == "finished" and found["overrides"] == overrides
    assert 0.95 <= found["val_accuracy"] <= 1 and found["val_loss"] < 0.3
    assert found["best_val_accuracy"] == max(row.get("val_accuracy", 0) for row in rows(tmp_path))
    assert checkpoint(tmp_path, "best.pt")["progress"]["epochs"] == found["best_epoch"]
    assert len(json.loads((tmp_path / "plan.json").read_text())["groups"]) == 12
    assert "stem.no_decay" in outcome.out and "\x1b" not in outcome.out
    assert "epoch 15/15" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(("command", "flags"), [("train", ["--help"]), ("explain", ["--cfg", "job"])])
def test_help_and_cfg_load_no_torch_and_list_every_group(command, flags, tmp_path):
    done = python("-X", "importtime", ROOT / "scripts" / f"{command}.py", *flags, cwd=tmp_path)
    assert "hydra_optim.cli" in done.stderr and " torch" not in done.stderr and "Warning" not in done.stderr
    assert all(f"\n{group}:" in f"\n{done.stdout}" for group in (*GROUPS, "model", "data", "train"))
    assert flags != ["--help"] or "\nrecipe: dfdc, grit" in done.stdout


def test_accumulation_counts_updates_and_logs_the_peak_rate(tmp_path):
    overrides = "model=vit_mini grouping=vit_layer_decay train.batch_size=144 train.accumulate=4 train.epochs=3"
    train(tmp_path, *overrides.split(), "schedule.warmup=1ep", "schedule.warmup_lr=0", "train.log_every=1")
    rates = [row["lr"] for row in rows(tmp_path) if row["kind"] == "train"]
    assert len(rates) == 9
    assert rates[:4] == pytest.approx([0, 1e-3 / 3, 2e-3 / 3, 1e-3])


def test_accumulating_equals_the_larger_batch(tmp_path):
    train(tmp_path / "large", *PLAIN, "train.batch_size=400")
    train(tmp_path / "small", *PLAIN, "train.batch_size=100", "train.accumulate=4")
    torch.testing.assert_close(checkpoint(tmp_path / "large")["model"], checkpoint(tmp_path / "small")["model"])
    assert result(tmp_path / "large")["val_loss"] == pytest.approx(result(tmp_path / "small")["val_loss"], rel=1e-5)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("baseline"), *PLAIN)
    return folder


def test_a_seed_repeats_a_run(baseline, tmp_path):
    train(tmp_path, *PLAIN)
    assert_same_run(baseline, tmp_path)


@pytest.mark.parametrize(
    "override",
    [
        "train.seed=1",
        "train.mixup=0.4",
        "train.label_smoothing=0",
        "train.precision=BF16",
        "train.precision=fp16",
    ],
)
def test_a_key_changes_the_run_and_it_still_learns(override, baseline, tmp_path):
    train(tmp_path, *PLAIN, override)
    assert result(baseline)["val_loss"] != result(tmp_path)["val_loss"]
    assert result(tmp_path)["val_accuracy"] > 0.5


def test_compile_trains_the_same_model(baseline, tmp_path):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph.forward):
        train(tmp_path, *PLAIN, "train.compile=true")
    assert len(graphs) == 1  # the last, short batch has the same shape
    torch.testing.assert_close(checkpoint(tmp_path)["model"], checkpoint(baseline)["model"])


def test_plateau_is_given_the_validation_metric(tmp_path):
    train(
        tmp_path,
        *PLAIN,
        "train.epochs=4",
        "schedule=plateau",
        "schedule.patience=0",
        "schedule.threshold=0.99",
    )
    assert [row["lr"] for row in rows(tmp_path) if row["kind"] == "epoch"] == pytest.approx([0.1, 0.1, 0.01, 0.001])


def flaky(num_classes, bad):
    """A model whose gradients are infinite in the backward passes numbered `bad`."""
    from tests.helpers import Tiny

    model, passes = Tiny(num_classes), iter(range(10**6))
    model.fc.bias.register_hook(lambda grad: grad + (math.inf if next(passes) in bad else 0))
    return model


@pytest.mark.parametrize("guard", ["clip=global_norm", "train.precision=fp16"])
def test_skipped_updates_are_counted_and_leave_the_schedule_alone(guard, tmp_path):
    outcome = train(tmp_path, *TINY, "model._target_=tests.train.test_run.flaky", "+model.bad=[3,4]", guard)
    skipped, saved = result(tmp_path)["skipped_updates"], checkpoint(tmp_path)
    assert skipped == 2 and "2 updates were skipped" in outcome.out
    assert saved["scheduler"]["last_epoch"] == saved["optimizer"]["state"][0]["step"] == 18
    assert saved["scaler"].get("scale") == (2**14 if "fp16" in guard else None)


@pytest.mark.parametrize(
    ("bad", "guard"), [([13], "clip=none"), ([9], "clip=none"), (list(range(13, 50)), "clip=norm")]
)
def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(bad, guard, tmp_path):
    model = "model._target_=tests.train.test_run.flaky", f"+model.bad={bad}".replace(" ", "")
    outcome = train(tmp_path, *TINY, *model, guard, "train.epochs=5", "train.checkpoint_every=2", status=1)
    assert result(tmp_path)["status"] == "diverged" and "diverged at update" in outcome.err
    assert all(tensor.isfinite().all() for tensor in checkpoint(tmp_path)["model"].values())


def test_pretrained_resnet18_fine_tunes_on_a_folder(tmp_path):
    write_images(tmp_path / "images", count=15, side=40)
    data = (
        "data=folder",
        f"data.root={tmp_path}/images",
        "data.image_size=32",
        "data.workers=0",
        "train.batch_size=12",
    )
    train(
        tmp_path / "run",
        "model=resnet18",
        "grouping=layer_decay",
        "grouping.freeze=conv1",
        "train.epochs=8",
        "optimizer.lr=3e-3",
        *data,
    )
    import timm

    published = timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight
    assert torch.equal(checkpoint(tmp_path / "run")["model"]["conv1.weight"].cpu(), published)
    assert result(tmp_path / "run")["val_accuracy"] > 0.8


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, *TINY, "train.tensorboard=true", "grouping=backbone_head")
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("epoch/val_accuracy")
    assert [(event.step, event.value) for event in found] == [
        (r["update"], pytest.approx(r["val_accuracy"])) for r in rows(tmp_path)
    ]
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("group_lr/backbone")
    assert [event.value for event in found] == pytest.approx([0.1 * row["lr"] for row in rows(tmp_path)])


def use_a_wide_terminal():
    os.environ.update(TERM="xterm", COLUMNS="120")


def test_a_terminal_gets_a_bar_and_the_log_does_not(tmp_path):
    ours, theirs = pty.openpty()
    process = start([*TINY, f"hydra.run.dir={tmp_path}"], os.ttyname(theirs), use_a_wide_terminal)
    wait_until(lambda: (tmp_path / "result.json").exists() or not process.is_alive())
    with closing(os.fdopen(ours)):
        os.close(theirs)
        shown = b""
        with pytest.raises((OSError, EOFError)):
            while chunk := os.read(ours, 4096):
                shown += chunk
            raise EOFError
    assert b"20/20" in shown and b"  loss " in shown
    assert "\x1b" not in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer.lr=fast", "optimizer.lr"),
        ("grouping=swin_layer_decay grouping.layer_decay=75", "such as 0.75"),
        ("schedule.warmup=16ep", "longer than the run"),
        ("schedule=multistep schedule.milestones=[5ep,2ep]", "out of order"),
        ("+optimizer.wieght_decay=0", "Did you mean weight_decay"),
        ("+lr=0.1", "lr=0.1 is not a key"),
        ("optimizer=adamv", "Did you mean adam"),
        ("model=resnet81", "Did you mean resnet18"),
        ("model=timm model.name=resnet81", "model.name=resnet81 is not in timm. Did you mean"),
        ("model=timm model.name=resnet18.nope", "unknown tag"),
        ("model=timm model.name=facebook/dinov2-small", "+model.pretrained_model_name_or_path=facebook/dinov2-small"),
        ("grouping.layer_decay=0.8", "an option that does: grouping=layer_decay"),
        ("train.test=true", "no test split"),
        ("train.device=mps", "needs an Apple GPU"),
        ("model=timm", "model.name has no value"),
        ("model._target_=tests.helpers.Tiny", "Add model=custom"),
        ("model=custom model._target_=tests.helpers.Nope", "can't be imported"),
        ("model=custom model._target_=tests.helpers.Tiny +model.num_classes=3", "gives (2, 3)"),
        ("+model.args.widht=3", "widht"),
        ("grouping=vit_layer_decay", "Use grouping=swin_layer_decay"),
        ("grouping.freeze=*", "Every parameter is frozen"),
        ("optimizer=sgd optimizer.nesterov=true optimizer.momentum=0", "needs momentum"),
        ("data=folder", "data.root has no value"),
        ("data=folder data.root=/no/such/folder", "is not a folder"),
        ("train.resume=/no/such.pt", "is not a file"),
        ("train.device=cuda:99", "Set train.device=cpu"),
        ("train.device=tpu", "Choose from auto"),
        ("train.strategy=fsdp2", "torchrun"),
        ("train.checkpoint_every=0", "less than one update"),
        ("train.epochs=0", "at least 1"),
        ("train.seed=0,1", "multirun"),
        ("train.resume=lr=1,seed=0/last.pt", "train.resume='lr=1,seed=0/last.pt'"),
    ],
)
def test_a_mistake_stops_the_run_in_a_few_lines(overrides, words, tmp_path):
    outcome = train(tmp_path, *overrides.split(), status=1)
    assert words in outcome.err and len(outcome.err.splitlines()) <= 6 and "Traceback" not in outcome.err
    assert not (tmp_path / "metrics.jsonl").exists()


def test_weights_that_cannot_be_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    assert "can't be downloaded" in train(tmp_path, "model=resnet18", status=1).err


def test_the_traceback_can_be_had(tmp_path, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "Traceback" in python(TRAIN, "optimizer=adamv", cwd=tmp_path, status=1).stderr


CLEAN = "defaults:\n  - adamw\n  - _self_\nlr: 0.0001\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", '"1e-4"'),
    ],
)
def test_yaml_as_people_save_it(text, tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer" / "mine.yaml").write_bytes(text.encode())
    quiet = "explain.format=json", "explain.plot=false", f"hydra.run.dir={tmp_path}/out"
    assert json.loads(call("explain", "--config-dir", tmp_path, "optimizer=mine", *quiet).out)["lr"] == 1e-4


@pytest.mark.parametrize(
    ("text", "words"),
    [("lr: [1\n", "mine.yaml"), ("# padding\n" * 200_000, "over the limit")],
    ids=["broken", "large"],
)
def test_yaml_that_is_broken_or_too_large(text, words, tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer" / "mine.yaml").write_text(text)
    assert words in train(tmp_path / "out", "--config-dir", tmp_path, "optimizer=mine", status=1).err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_cuda(precision, tmp_path):
    train(tmp_path, "train.device=cuda", f"train.precision={precision}", "clip=global_norm")
    assert result(tmp_path)["val_accuracy"] > 0.9
