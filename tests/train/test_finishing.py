"""From a trained run to a tested, exported model; and the other keys that a whole job needs."""

import json

import pytest
import safetensors.torch
import timm
import timm.data
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from hydra_optim.train.batches import Epoch
from hydra_optim.train.keys import Train
from tests.commands import TINY, assert_same_run, call, checkpoint, result, rows, train, write_images
from tests.helpers import Tiny


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A timm model with a weight average, on a folder with a test split."""
    folder = tmp_path_factory.mktemp("job")
    write_images(folder / "images" / "train", side=24)
    write_images(folder / "images" / "test", ["dog", "eel"], count=3, side=24)
    model = "model=vit_mini", "model.args.depth=1", "data.image_size=16", "optimizer.ema_decay=0.5"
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


def test_a_finished_run_is_evaluated_on_any_folder(job, tmp_path):
    folder, _ = job
    expected = "on 6 images: accuracy {test_accuracy:.4f}, loss {test_loss:.4f}".format(**result(folder / "run"))
    assert expected in call("evaluate", folder / "run").out
    assert expected in call("evaluate", folder / "run", folder / "images" / "test").out
    assert "has the classes fox" in call("evaluate", folder / "run", write_images(tmp_path, ["dog", "fox"], 1)).err


def test_a_users_own_class_loads_its_export(tmp_path):
    said = train(tmp_path / "run", *TINY, "optimizer.lr=0", "train.epochs=9", "train.patience=2").out
    assert "Stopped early" in said and result(tmp_path / "run")["epochs"] == 3
    assert "no test split" in call("evaluate", tmp_path / "run").err
    assert call("evaluate", tmp_path / "run", "--export", tmp_path / "out").status == 0
    described = json.loads((tmp_path / "out" / "config.json").read_text())
    assert described["pretrained_cfg"]["input_size"] == [3, 8, 8] and described["label_names"] == list("0123456789")
    Tiny(10).load_state_dict(safetensors.torch.load_file(tmp_path / "out" / "model.safetensors"))


def tinted(count, label_shift=0):
    labels = torch.arange(count) % 3
    images = torch.eye(3)[labels].view(-1, 3, 1, 1).expand(-1, 3, 8, 8)
    return dict.fromkeys(("train", "val", "test"), TensorDataset(images, labels + label_shift))


def test_a_users_own_dataset(tmp_path):
    own = *TINY, "data=custom", "data._target_=tests.train.test_finishing.tinted", "+data.count=30", "data.workers=0"
    assert "set data.num_classes" in train(tmp_path, *own, status=1).err
    assert "has the label 3" in train(tmp_path, *own, "data.num_classes=3", "+data.label_shift=1", status=1).err
    train(tmp_path, *own, "data.num_classes=3", "optimizer.lr=0.05", "train.batch_size=6", "train.test=true")
    assert result(tmp_path)["test_accuracy"] == 1


@pytest.mark.parametrize("seed", range(5))
def test_cutmix_gives_each_label_its_share_of_the_pixels(seed):
    def read(sample):
        return torch.full((3, 16, 16), float(sample[1])), sample[1]

    batch = Epoch([(0, label) for label in range(4)], read, Train(cutmix=1.0, seed=seed), epoch=0)[0]
    for image, label, other in zip(batch.images, batch.labels, batch.mixed_labels, strict=True):
        assert (image == label).float().mean() == pytest.approx(batch.mix) and (
            (image == label) | (image == other)
        ).all()


def test_a_schedule_free_optimizer_is_validated_and_saved_in_eval_mode(tmp_path):
    own = "~optimizer", "+optimizer={_target_:schedulefree.AdamWScheduleFree,lr:0.01}", "schedule=constant"
    train(tmp_path, *TINY, *own)
    assert result(tmp_path)["val_accuracy"] > 0.5
    assert not any(group["train_mode"] for group in checkpoint(tmp_path)["optimizer"]["param_groups"])


def test_reading_each_update_late_changes_nothing(tmp_path, monkeypatch):
    job = (
        *TINY,
        "model._target_=tests.train.test_run.flaky",
        "+model.bad=[3,4]",
        "clip=global_norm",
        "train.log_every=1",
    )
    train(tmp_path / "late", *job)
    monkeypatch.setattr("hydra_optim.train.learner.Learner.can_finish_late", False)
    train(tmp_path / "at_once", *job)
    assert_same_run(tmp_path / "late", tmp_path / "at_once")


def test_find_lr_suggests_a_learning_rate_that_trains(tmp_path):
    said = call("train", "--find-lr", *TINY, "train.batch_size=32", f"hydra.run.dir={tmp_path}").out
    suggestion = json.loads((tmp_path / "find_lr.json").read_text())["suggestion"]
    assert "find_lr.png" in said and not (tmp_path / "result.json").exists()
    train(tmp_path, *TINY, "train.batch_size=32", f"optimizer.lr={suggestion}")
    assert result(tmp_path)["val_accuracy"] > 0.85
