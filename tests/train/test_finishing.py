"""From a trained run to a tested, exported model; and the other keys that a whole job needs."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import timm.data
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, random_split

from tests.commands import TINY, assert_same_run, call, checkpoint, result, rows, sweep, train, write_images
from tests.helpers import Tiny
from tests.train.support import FLAKY, SMALL


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A timm model with a weight average, on a folder with a test split."""
    folder = tmp_path_factory.mktemp("job")
    write_images(folder / "images" / "train", side=24)
    write_images(folder / "images" / "test", ["dog", "eel"], count=3, side=24)
    model = (
        "model=vit_mini",
        "model.args.depth=1",
        "data.image_size=16",
        "optimizer.ema_decay=0.999",
        "optimizer.ema_warmup=true",
    )
    data = "data=folder", f"data.root={folder}/images", "data.workers=0", "train.batch_size=8", "train.epochs=3"
    said = train(folder / "run", *model, *data, "train.device=cpu", "train.test=true", "train.export=true").out
    return folder, said


def test_timm_loads_the_export_and_gets_the_test_score(job):
    folder, _ = job
    model = timm.create_model(f"local-dir:{folder}/run", pretrained=True).eval()
    transform, classes = (
        timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        model.pretrained_cfg["label_names"],
    )
    paths = sorted((folder / "images" / "test").glob("*/*.png"))
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    logits = model(torch.stack([transform(Image.open(path)) for path in paths]))
    found = result(folder / "run")
    assert classes == ["cat", "dog", "eel"] and found["test_loss"] == pytest.approx(
        cross_entropy(logits, labels).item(), rel=1e-5
    )
    assert found["test_accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())


def test_the_average_is_ranked_and_exported(job):
    folder, said = job
    best, last_row = checkpoint(folder / "run", "best.pt"), rows(folder / "run")[-1]
    exported = safetensors.torch.load_file(folder / "run" / "model.safetensors")
    torch.testing.assert_close(exported, best["averaged_model"], rtol=0, atol=0)
    assert not torch.equal(exported["head.weight"], best["model"]["head.weight"])
    assert result(folder / "run")["val_loss"] == last_row["val_loss"] != last_row["raw_val_loss"]
    assert result(folder / "run")["ranked_weights"] == "average" and "is what is ranked" in said


@pytest.mark.parametrize("keys", ["optimizer.ema_decay=0.999", "optimizer.ema_decay=0.95 train.patience=1"])
def test_an_average_that_would_still_be_the_starting_weights_is_refused_before_training(keys, tmp_path):
    """Of 90 updates, patience may leave 20."""
    assert "optimizer.ema_warmup" in train(tmp_path, *SMALL, "train.epochs=9", *keys.split(), status=1).err
    assert not rows(tmp_path)


@pytest.mark.zoo
def test_halving_never_judges_such_an_average(tmp_path):
    job = *SMALL, "train.epochs=9", "optimizer.ema_decay=0.95", "hydra/sweeper=halving", "optimizer.lr=1e-3,1e-2"
    assert "optimizer.ema_warmup" in sweep(tmp_path, *job, status=1).err
    assert (tmp_path / "optimizer.lr=0.001" / "last.pt").exists()


def test_a_finished_run_is_evaluated_on_any_folder(job, tmp_path):
    folder, _ = job
    expected = "on 6 images: accuracy {test_accuracy:.4f}, loss {test_loss:.4f}".format(**result(folder / "run"))
    assert expected in call("evaluate", folder / "run").out
    assert expected in call("evaluate", folder / "run", folder / "images" / "test").out
    write_images(folder / "images" / "dev", count=1)  # training would refuse this
    assert expected in call("evaluate", folder / "run").out
    assert "has the classes fox" in call("evaluate", folder / "run", write_images(tmp_path, ["dog", "fox"], 1)).err


def test_a_users_own_class_loads_its_export(tmp_path):
    said = train(
        tmp_path / "run",
        *SMALL,
        "data.test_fraction=0",
        "data.val_fraction=0.01",
        "train.batch_size=900",
        "optimizer.lr=0",
        "train.epochs=9",
        "train.patience=2",
    ).out
    assert "Stopped early" in said and result(tmp_path / "run")["epochs"] == 3
    assert "no test split" in call("evaluate", tmp_path / "run").err
    assert call("evaluate", tmp_path / "run", "--export", tmp_path / "out").status == 0
    described = json.loads((tmp_path / "out" / "config.json").read_text())
    assert described["pretrained_cfg"]["input_size"] == [3, 8, 8] and described["label_names"] == list("0123456789")
    Tiny(10).load_state_dict(safetensors.torch.load_file(tmp_path / "out" / "model.safetensors"))


def tinted(count):
    labels = torch.arange(count) % 3
    images = torch.eye(3)[labels].view(-1, 3, 1, 1).expand(-1, 3, 8, 8)
    return dict.fromkeys(("train", "val", "test"), TensorDataset(images, labels))


def own_data(function):
    return *TINY, "data=custom", f"data._target_=tests.train.test_finishing.{function}", "data.workers=0"


def at_random():
    """Noise with random labels, split by the global generator, as many users do."""
    generator = torch.Generator().manual_seed(0)
    samples = TensorDataset(torch.randn(36, 3, 8, 8, generator=generator), torch.randint(3, (36,), generator=generator))
    return dict(zip(("train", "val", "test"), random_split(samples, [12, 12, 12]), strict=True))


def test_a_users_own_dataset(tmp_path):
    job = "+data.count=30", "data.num_classes=3", "optimizer.lr=0.05", "train.batch_size=6", "train.test=true"
    train(tmp_path, *own_data("tinted"), *job)
    assert result(tmp_path)["test_accuracy"] == 1

    assert "only your code knows" in call("evaluate", tmp_path, write_images(tmp_path / "images", "012", 1)).err
    assert call("evaluate", tmp_path, "--export", tmp_path).status == 0
    assert "mean" not in json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]


def test_a_random_split_is_the_same_when_the_run_is_evaluated(tmp_path):
    train(tmp_path, *own_data("at_random"), "data.num_classes=3", "train.test=true")
    assert f"loss {result(tmp_path)['test_loss']:.4f}" in call("evaluate", tmp_path).out


def test_text_from_the_environment_is_read_again_and_never_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PHOTOS", str(write_images(tmp_path / "s3cret", count=5)))
    monkeypatch.setenv("ACTIVATION", "hard_mish")
    (tmp_path / "s3cret" / "cat" / "cut.png").touch()
    data = "data=folder", "data.root=${oc.env:PHOTOS}", "data.test_fraction=0.2", "data.skip_unreadable=true"
    model = "model=vit_mini", "model.args.depth=1", "+model.args.act_layer=${oc.env:ACTIVATION}"
    run = tmp_path / "run"
    train(run, *data, *model, "train.epochs=1", "train.test=true", "train.export=true", "train.tensorboard=true")
    assert f"loss {result(run)['test_loss']:.4f}" in call("evaluate", run).out
    for path in filter(Path.is_file, run.rglob("*")):
        assert b"s3cret" not in path.read_bytes() and b"hard_mish" not in path.read_bytes(), path
    assert "${oc.env:ACTIVATION}" in json.loads((run / "config.json").read_text())["model_args"]["act_layer"]


def test_a_schedule_free_optimizer_is_validated_and_saved_in_eval_mode(tmp_path):
    own = "~optimizer", "+optimizer={_target_:schedulefree.AdamWScheduleFree,lr:0.01}", "schedule=constant"
    train(tmp_path, *SMALL, *own)
    assert result(tmp_path)["val_accuracy"] > 0.5
    assert not any(group["train_mode"] for group in checkpoint(tmp_path)["optimizer"]["param_groups"])


def test_reading_each_update_late_changes_nothing(tmp_path, monkeypatch):
    job = *FLAKY, "+model.bad=[3,4]", "clip=global_norm", "train.log_every=1"
    train(tmp_path / "late", *job)
    monkeypatch.setattr("hydra_optim.train.learner.Learner.can_finish_late", False)
    train(tmp_path / "at_once", *job)
    assert_same_run(tmp_path / "late", tmp_path / "at_once")


@pytest.mark.zoo
def test_find_lr_suggests_a_learning_rate_that_trains(tmp_path):
    said = call("train", "--find-lr", *TINY, "train.batch_size=32", f"hydra.run.dir={tmp_path}").out
    suggestion = json.loads((tmp_path / "find_lr.json").read_text())["suggestion"]
    assert "find_lr.png" in said and not (tmp_path / "result.json").exists()
    train(tmp_path, *TINY, "train.batch_size=32", f"optimizer.lr={suggestion}")
    assert result(tmp_path)["val_accuracy"] > 0.85


def test_find_lr_writes_its_curve_and_starts_no_run(tmp_path):
    said = train(tmp_path, "--find-lr", *SMALL).out
    assert 1e-4 < json.loads((tmp_path / "find_lr.json").read_text())["suggestion"] < 1
    assert "find_lr.png" in said and not (tmp_path / "result.json").exists()
