import shutil
import struct
import unicodedata
import zlib

import numpy
import pytest
from PIL import Image

from hydra_optim import ConfigError
from hydra_optim.train import data, images
from tests.commands import TINY, result, train, write_images


def labelled(samples):
    return [(path.rsplit("/", 2)[1], label) for path, label in samples]


def test_clutter_changes_nothing(tmp_path):
    clean = data.folder(root=str(write_images(tmp_path / "clean")))
    root = write_images(tmp_path / "messy")
    for junk in (".ipynb_checkpoints", "__MACOSX/cat", "cat/.ipynb_checkpoints", "dog/__MACOSX"):
        shutil.copytree(tmp_path / "clean" / "cat", root / junk)
    for junk in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "cat/Thumbs.db", "README.txt"):
        (root / junk).write_bytes(b"junk")
    assert data.folder(root=str(root)).fingerprint() == clean.fingerprint()
    (root / "cat" / "9.png").rename(root / "cat" / "9 é.PNG")
    assert labelled(data.folder(root=str(root)).train) == labelled(clean.train)


def test_one_folder_gets_a_seeded_split_of_each_class(tmp_path):
    write_images(tmp_path)
    first, again, other = (data.folder(root=str(tmp_path), split_seed=seed) for seed in (0, 0, 1))
    assert first.val == again.val != other.val
    assert [label for _, label in first.val] == [0, 0, 1, 1, 2, 2]
    assert len(set(first.train + first.val)) == 30


@pytest.mark.parametrize("name", ["val", "valid", "Validation"])
def test_labels_hold_when_validation_lacks_a_class_or_spells_it_otherwise(name, tmp_path):
    write_images(tmp_path / "train", ["ant", "crème brûlée", "zebra"], count=2)
    write_images(tmp_path / name, [decomposed := unicodedata.normalize("NFD", "crème brûlée"), "zebra"], count=1)
    write_images(tmp_path / "test", count=1)
    found = data.folder(root=str(tmp_path))
    assert found.classes == ["ant", "crème brûlée", "zebra"]
    assert labelled(found.val) == [(decomposed, 1), ("zebra", 2)]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"train": "ab", "val": "ac"}, "validates on c"),
        ({"train": "ab", "val": "ab", "valid": "ab"}, "both val and valid"),
        ({"val": "ab"}, "no train/"),
        ({".": "a"}, "only the class a"),
        ({}, "no folders with images"),
    ],
)
def test_layouts_that_are_refused(layout, message, tmp_path):
    for split, classes in layout.items():
        write_images(tmp_path / split, classes, count=2)
    with pytest.raises(ConfigError, match=message):
        data.folder(root=str(tmp_path))


@pytest.mark.parametrize("kind", ["L", "P", "CMYK", "RGBA", "LA", "16 bits", "rotated"])
def test_image_modes_read_as_the_clean_form(kind, tmp_path):
    grey = numpy.arange(24, dtype="uint8").reshape(4, 6) * 10
    image, path, keys = Image.fromarray(grey), tmp_path / ("a.tiff" if kind == "CMYK" else "a.png"), {}
    if kind == "rotated":
        keys["exif"] = Image.Exif()
        keys["exif"][0x0112] = 6
        image = image.transpose(Image.Transpose.ROTATE_90)
    else:
        image = Image.fromarray(grey.astype("uint16") * 257) if kind == "16 bits" else image.convert(kind)
    image.save(path, **keys)
    assert numpy.array_equal(images.read(str(path), "RGB"), numpy.stack([grey] * 3, axis=-1))


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert images.read(str(tmp_path / "a.png"), "RGB").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    path = write_images(tmp_path) / "cat" / "0.png"
    old = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + old[24:29]
    path.write_bytes(old[:12] + header + struct.pack(">I", zlib.crc32(header)) + old[33:])
    with pytest.raises(ConfigError, match=r"0\.png.*limit"):
        data.folder(root=str(tmp_path))


def test_an_unreadable_image_is_named_and_can_be_skipped(tmp_path):
    bad = write_images(tmp_path / "images") / "dog" / "cut.jpg"
    Image.effect_noise((200, 200), 50).save(bad)
    bad.write_bytes(bad.read_bytes()[:-4000])
    job = *TINY, "data=folder", f"data.root={tmp_path}/images"
    said = train(tmp_path / "run", *job, status=1).err
    assert str(bad) in said and "data.skip_unreadable=true" in said
    assert str(bad) in train(tmp_path / "late", *job, "data.verify=false", status=1).err
    assert f"Skipping {bad}" in train(tmp_path / "run", *job, "data.skip_unreadable=true").out
    assert result(tmp_path / "run")["status"] == "finished"


def test_validation_uses_timms_transform_for_the_model(tmp_path):
    import timm.data
    import torch

    from hydra_optim.train.models import input_of
    from hydra_optim.train.options import Folder
    from tests.helpers import vit_tiny

    model, found = vit_tiny(), data.folder(root=str(write_images(tmp_path, side=300, count=2)))
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    path, wanted = found.val[0][0], input_of(model, Folder())
    assert torch.equal(found.reader(wanted, False)(path), theirs(Image.open(path)))
    assert not torch.equal(found.reader(wanted, True)(path), theirs(Image.open(path)))
