import fcntl
import json
import os
import pty
import struct
import termios
from contextlib import closing

import pytest
import torch

from hydra_optim.config.reader import GROUPS
from tests.commands import (
    ROOT,
    TRAIN,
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
from tests.train.support import FEW_DIGITS, FLAKY, SMALL, zoo

PLAIN = [*SMALL, "+model.dropout=0", "optimizer=sgd"]


@pytest.mark.zoo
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


@pytest.mark.parametrize(("command", "flags"), [("train", ["--help"]), zoo("explain", ["--cfg", "job"])])
def test_help_and_cfg_load_no_torch_and_list_every_group(command, flags, tmp_path):
    done = python("-X", "importtime", ROOT / "scripts" / f"{command}.py", *flags, cwd=tmp_path)
    assert "hydra_optim.cli" in done.stderr and " torch" not in done.stderr and "Warning" not in done.stderr
    assert all(f"\n{group}:" in f"\n{done.stdout}" for group in (*GROUPS, "model", "data", "train"))
    assert flags != ["--help"] or "\nrecipe: dfdc, grit" in done.stdout


def test_accumulation_counts_updates_and_logs_the_peak_rate(tmp_path):
    job = "grouping=swin_layer_decay", "schedule=poly", *FEW_DIGITS, "train.accumulate=4", "train.epochs=3"
    train(tmp_path, *job, "schedule.warmup=1ep", "schedule.warmup_lr=0", "train.log_every=1")
    assert len(json.loads((tmp_path / "plan.json").read_text())["groups"]) == 12
    assert "epoch 3/3" in (tmp_path / "train.log").read_text()
    rates = [row["lr"] for row in rows(tmp_path) if row["kind"] == "train"]
    assert len(rates) == 9
    assert rates[:4] == pytest.approx([0, 1e-3 / 3, 2e-3 / 3, 1e-3])


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("baseline"), *PLAIN)
    return folder


def test_accumulating_equals_the_larger_batch(baseline, tmp_path):
    train(tmp_path, *PLAIN, "train.batch_size=6", "train.accumulate=3")
    torch.testing.assert_close(checkpoint(baseline)["model"], checkpoint(tmp_path)["model"])
    assert result(baseline)["val_loss"] == pytest.approx(result(tmp_path)["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    "override",
    [
        "train.precision=BF16",
        *map(zoo, ["train.seed=1", "train.mixup=0.4", "train.label_smoothing=0", "train.precision=fp16"]),
    ],
)
def test_a_key_changes_the_run_and_it_still_learns(override, baseline, tmp_path):
    train(tmp_path, *PLAIN, override)
    assert result(baseline)["val_loss"] != result(tmp_path)["val_loss"]
    assert result(tmp_path)["val_accuracy"] > 0.5


@pytest.mark.zoo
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


@pytest.mark.parametrize("guard", [zoo("clip=global_norm"), "train.precision=fp16"])
def test_skipped_updates_are_counted_and_leave_the_schedule_alone(guard, tmp_path):
    outcome = train(tmp_path, *FLAKY, "+model.bad=[3,4]", guard)
    skipped, saved = result(tmp_path)["skipped_updates"], checkpoint(tmp_path)
    assert skipped == 2 and "2 updates were skipped" in outcome.out
    assert saved["scheduler"]["last_epoch"] == saved["optimizer"]["state"][0]["step"] == 18
    assert saved["scaler"].get("scale") == (2**14 if "fp16" in guard else None)


@pytest.mark.parametrize(
    ("bad", "guard"), [([13], "clip=none"), zoo([9], "clip=none"), (list(range(13, 50)), "clip=norm")]
)
def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(bad, guard, tmp_path):
    bad_passes = f"+model.bad={bad}".replace(" ", "")
    outcome = train(tmp_path, *FLAKY, bad_passes, guard, "train.epochs=5", "train.checkpoint_every=2", status=1)
    assert result(tmp_path)["status"] == "diverged" and "diverged at update" in outcome.err
    assert all(tensor.isfinite().all() for tensor in checkpoint(tmp_path)["model"].values())


def test_a_run_too_short_for_a_streak_diverges_if_every_update_is_skipped(tmp_path):
    job = *FLAKY, "+model.bad=[0,1]", "clip=norm", "train.batch_size=180"
    assert "no gradient was finite" in train(tmp_path, *job, status=1).err


@pytest.mark.zoo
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
    from tensorboard.backend.event_processing import event_accumulator as events

    train(tmp_path, *SMALL, "train.tensorboard=true", "grouping=backbone_head")
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("epoch/val_accuracy")
    assert [(event.step, event.value) for event in found] == [
        (r["update"], pytest.approx(r["val_accuracy"])) for r in rows(tmp_path)
    ]
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("group_lr/backbone")
    assert [event.value for event in found] == pytest.approx([0.1 * row["lr"] for row in rows(tmp_path)])


def test_a_terminal_gets_a_bar_and_the_log_does_not(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))  # rows and columns
    process = start([*SMALL, f"hydra.run.dir={tmp_path}"], os.ttyname(theirs))
    wait_until(lambda: (tmp_path / "result.json").exists() or not process.is_alive())
    with closing(os.fdopen(ours)):
        os.close(theirs)
        shown = b""
        with pytest.raises((OSError, EOFError)):
            while chunk := os.read(ours, 4096):
                shown += chunk
            raise EOFError
    assert b"| 10/20" in shown and b"  loss " in shown
    assert "10/20" not in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        zoo("optimizer.lr=-1", "optimizer.lr=-1"),
        zoo("optimizer.lr=nan", "optimizer.lr=nan"),
        zoo("optimizer.lr=fast", "optimizer.lr"),
        zoo("grouping=swin_layer_decay grouping.layer_decay=75", "such as 0.75"),
        zoo("schedule.warmup=16ep", "longer than the run"),
        zoo("schedule=multistep schedule.milestones=[5ep,2ep]", "out of order"),
        zoo("+optimizer.wieght_decay=0", "Did you mean weight_decay"),
        ("+lr=0.1", "lr=0.1 is not a key"),
        zoo("optimizer=adamv", "Did you mean adam"),
        zoo("model=resnet81", "Did you mean resnet18"),
        ("model=timm model.name=resnet81", "model.name=resnet81 is not in timm. Did you mean"),
        zoo("model=timm model.name=resnet18.nope", "unknown tag"),
        zoo(
            "model=timm model.name=facebook/dinov2-small", "+model.pretrained_model_name_or_path=facebook/dinov2-small"
        ),
        zoo("grouping.layer_decay=0.8", "an option that does: grouping=layer_decay"),
        zoo("train.test=true", "no test split"),
        zoo("train.device=mps", "needs an Apple GPU"),
        zoo("model=timm", "model.name has no value"),
        ("model._target_=tests.helpers.Tiny", "Add model=custom"),
        zoo("model=custom model._target_=tests.helpers.Nope", "can't be imported"),
        ("model=custom model._target_=tests.helpers.Tiny +model.num_classes=3", "gives (2, 3)"),
        zoo("+model.args.widht=3", "widht"),
        zoo("grouping=vit_layer_decay", "Use grouping=swin_layer_decay"),
        zoo("grouping.freeze=*", "Every parameter is frozen"),
        zoo("optimizer=sgd optimizer.nesterov=true optimizer.momentum=0", "needs momentum"),
        zoo("data=folder", "data.root has no value"),
        zoo("data=folder data.root=/no/such/folder", "is not a folder"),
        zoo("train.resume=/no/such.pt", "is not a file"),
        zoo("train.device=cuda:99", "Set train.device=cpu"),
        zoo("train.device=tpu", "Choose from auto"),
        zoo("train.strategy=fsdp2", "torchrun"),
        zoo("train.checkpoint_every=0", "less than one update"),
        zoo("train.epochs=0", "at least 1"),
        zoo("train.seed=0,1", "multirun"),
        zoo("train.resume=lr=1,seed=0/last.pt", "train.resume='lr=1,seed=0/last.pt'"),
    ],
)
def test_a_mistake_stops_the_run_in_a_few_lines(overrides, words, tmp_path):
    outcome = train(tmp_path, *overrides.split(), status=1)
    assert words in outcome.err and len(outcome.err.splitlines()) <= 6 and "Traceback" not in outcome.err
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.zoo
def test_weights_that_cannot_be_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    assert "can't be downloaded" in train(tmp_path, "model=resnet18", status=1).err


@pytest.mark.zoo
def test_the_traceback_can_be_had(tmp_path, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "Traceback" in python(TRAIN, "optimizer=adamv", cwd=tmp_path, status=1).stderr


CLEAN = "defaults:\n  - adamw\n  - _self_\nlr: 0.0001\n"


@pytest.mark.zoo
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


@pytest.mark.zoo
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
