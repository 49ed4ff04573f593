import json

import pytest
from PIL import Image

from tests.commands import call, rows, train, write_images
from tests.train.support import SMALL


def explain(folder, *overrides):
    outcome = call("explain", *overrides, f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}")
    assert outcome.status == 0, outcome.err
    return outcome.out


def test_the_table_the_reasons_and_the_picture(tmp_path):
    said = explain(
        tmp_path,
        "model=vit_mini",
        "grouping=vit_layer_decay",
        "explain.tensors=pos_embed",
        "grouping.freeze=norm",
    )
    assert "level 0 of 5 (by data flow); no decay: named by the model's no_weight_decay" in said
    assert "Frozen: 2 parameters (128 elements): norm." in said
    assert ["level_4", "4", "4", "49,152", "0.00075", "0.05"] in map(str.split, said.splitlines())
    assert Image.open(tmp_path / "explain.png").width > 1000


def test_it_shows_what_training_then_does_and_spares_its_folder(tmp_path):
    overrides = *SMALL, "grouping=backbone_head", "schedule.warmup=25%", "train.log_every=1"
    train(tmp_path, *overrides)
    stored = (tmp_path / "plan.json").read_text()
    record = json.loads(explain(tmp_path, *overrides, "explain.format=JSON", "explain.plot=false"))
    assert record["groups"] == json.loads(stored)["groups"] and (tmp_path / "plan.json").read_text() == stored
    assert record["schedule"]["lr"]["head"][:-1] == pytest.approx(
        [r["lr"] for r in rows(tmp_path) if r["kind"] == "train"]
    )


@pytest.mark.zoo
def test_each_point_of_a_sweep(tmp_path):
    lines = explain(
        tmp_path, "-m", "grouping=layer_decay", "grouping.layer_decay=0.5,0.8", "explain.format=json"
    ).splitlines()
    assert [json.loads(line)["groups"][-1]["lr"] for line in lines] == pytest.approx([1e-3 * 0.5**5, 1e-3 * 0.8**5])
    assert len(list(tmp_path.glob("grouping.layer_decay=0.*/explain.png"))) == 2


def test_no_weights_or_images_are_loaded(tmp_path):
    for path in write_images(tmp_path / "images").rglob("*.png"):
        path.write_bytes(b"")
    huge = (
        "model=timm",
        "model.name=ViT_Gigantic_patch14_clip_224",
        "+model.args.depth=2",
        "explain.plot=false",
        "model.pretrained=true",
        "model.checkpoint=absent.pt",
    )
    said = explain(tmp_path, *huge, "grouping=layer_decay", "data=folder", f"data.root={tmp_path}/images")
    assert "in 8 group(s)" in said
    assert "Training" in explain(
        tmp_path, "data=folder", "data.root=absent", "explain.steps_per_epoch=9", "explain.plot=false"
    )


@pytest.mark.zoo
def test_a_users_own_schedule_is_stepped_through(tmp_path):
    own = "~schedule", "+schedule={_target_:torch.optim.lr_scheduler.StepLR,step_size:10}"
    rates = json.loads(explain(tmp_path, *SMALL, *own, "explain.format=json", "explain.plot=false"))["schedule"]["lr"][
        "all"
    ]
    assert rates == pytest.approx([1e-3] * 10 + [1e-4] * 10)
