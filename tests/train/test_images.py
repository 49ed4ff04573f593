import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from hydra_optim import ConfigError
from hydra_optim.errors import RunError
from hydra_optim.train import data, images
from hydra_optim.train.keys import OwnData
from tests.commands import TINY, train, write_images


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
        ({"fold_a": "ab", "fold_b": "AB"}, "fold_a, fold_b each hold a, b"),
        ({"train/day": "ab", "train/night": "ab"}, "data.train_folder=train/day data.val_folder=train/night"),
        ({"train": "ab", "dev": "ab"}, "dev holds the classes too"),
        ({"train": "ab", "val": "ab", "train2": "b"}, "train2 holds the classes too"),
        ({".": ["train", "test"]}, "has test/ but no train/ with class folders"),
        ({".": ["cat", "dog", "valid"]}, "has valid/ but no train/"),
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
    assert numpy.array_equal(images.read(str(path)).convert("RGB"), numpy.stack([grey] * 3, axis=-1))


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (1, 1), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert images.read(str(tmp_path / "a.png")).convert("RGB").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    path = write_images(tmp_path) / "cat" / "0.png"
    old = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + old[24:29]
    path.write_bytes(old[:12] + header + struct.pack(">I", zlib.crc32(header)) + old[33:])
    with pytest.raises(ConfigError, match=r"0\.png.*limit"):
        data.folder(root=str(tmp_path)).verify()


def test_an_unreadable_image_is_named_and_can_be_skipped(tmp_path, caplog):
    bad = write_images(tmp_path / "images") / "dog" / "cut.jpg"
    Image.effect_noise((200, 200), 50).save(bad)
    bad.write_bytes(bad.read_bytes()[:-4000])
    root = str(tmp_path / "images")
    with pytest.raises(ConfigError, match=r"dog/cut\.jpg.*data\.skip_unreadable=true"):
        data.folder(root=root).verify()
    late = train(tmp_path / "run", *TINY, "data=folder", f"data.root={root}", "data.verify=false", status=1)
    assert str(bad) in late.err
    found = data.folder(root=root, skip_unreadable=True)
    assert len(found.train + found.val) == 30 and "Skipping dog/cut.jpg" in caplog.text


def test_validation_uses_timms_transform_for_the_model(tmp_path):
    import timm.data
    import torch

    from hydra_optim.train.options import Folder
    from tests.helpers import vit_tiny

    model, found = vit_tiny(), data.folder(root=str(write_images(tmp_path, side=300, count=2)))
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    (path, _), wanted = found.val[0], Folder().input_of(model)
    assert torch.equal(found.reader(wanted, False)(found.val[0])[0], theirs(Image.open(path)))
    assert not torch.equal(found.reader(wanted, True)(found.val[0])[0], theirs(Image.open(path)))


def test_splits_under_other_names_are_not_taken_for_classes(tmp_path):
    for split in ("training_set", "test_set"):
        write_images(tmp_path / split, ["cat", "dog"], count=2)
    with pytest.raises(ConfigError, match=r"data\.train_folder=training_set data\.val_folder=test_set"):
        data.folder(root=str(tmp_path))
    found = data.folder(root=str(tmp_path), train_folder="training_set", val_folder="test_set")
    assert found.classes == ["cat", "dog"] and all("/test_set/" in path for path, _ in found.val)
    assert data.folder(root=str(tmp_path), train_folder=".").classes == ["test_set", "training_set"]


@pytest.mark.parametrize(
    ("layout", "keys", "classes"),
    [
        ({".": ["invalid", "valid"]}, {}, ["invalid", "valid"]),
        ({".": ["car", "train"]}, {}, ["car", "train"]),
        ({".": ["control", "test"]}, {"train_folder": "."}, ["control", "test"]),
        ({"train/a": ["images"], "train/b": ["images"]}, {}, ["a", "b"]),
        ({"train/a": ["day", "night"], "train/b": ["day", "night"]}, {"train_folder": "train"}, ["a", "b"]),
        ({"train": "ab", "dev": "ab"}, {"train_folder": "train"}, ["a", "b"]),
        ({"train": "ab", "plots": ["loss"]}, {}, ["a", "b"]),
    ],
)
def test_layouts_that_only_look_wrong(layout, keys, classes, tmp_path):
    for split, names in layout.items():
        write_images(tmp_path / split, names, count=2)
    assert data.folder(root=str(tmp_path), **keys).classes == classes


def test_what_is_passed_over_is_named_and_is_no_image(tmp_path, caplog):
    write_images(tmp_path, count=2)
    for suffix in ("jp2", "jpe", "tga"):
        Image.new("RGB", (8, 8)).save(tmp_path / "cat" / f"more.{suffix}")
    for name in ("0.CR2", "notes.txt"):  # the first is the raw file of 0.png
        (tmp_path / "cat" / name).touch()
    found = data.folder(root=str(tmp_path))
    found.verify()
    assert len(found.train + found.val) == 9 and "2 file(s) are left out" in caplog.text and "1 .txt" in caplog.text

    (tmp_path / "dog" / "scan.dcm").touch()
    with pytest.raises(ConfigError, match=r"scan\.dcm\. Convert"):
        data.folder(root=str(tmp_path))
    assert data.folder(root=str(tmp_path), skip_unreadable=True).fingerprint() == found.fingerprint()


def own(train, val, **keys):
    return data.load_own({"train": train, "val": val}, OwnData(augment=False, **keys), "mine", decode=True)


def test_own_splits_that_number_their_classes_differently(tmp_path):
    folders = {names: ImageFolder(write_images(tmp_path / names, names, count=1)) for names in ("abc", "ab", "ac")}
    assert own(folders["abc"], folders["ab"]).classes == list("abc")
    with pytest.raises(ConfigError, match="gives c the label 1, and the train split gives it 2"):
        own(folders["abc"], folders["ac"])


def test_own_items():
    def read(image, label):
        found = own([(image, label)], [(image, label)], num_classes=3)
        return found.reader(data.ModelInput((4, 4), 1, mean=(0,), std=(1,)), False)(found.val[0])

    deep = Image.fromarray(numpy.full((4, 4), 51 * 257, "uint16"))
    image, label = read(deep, 2.0)
    assert label == 2 and image.unique().tolist() == pytest.approx([0.2])
    for wrong in (3, -1, 0.7):
        with pytest.raises(RunError, match=f"has the label {wrong}"):
            read(deep, wrong)
    with pytest.raises(ConfigError, match=r"set data\.num_classes"):
        own([(deep, 0)], [(deep, 0)])


@pytest.mark.parametrize("link", ["val", "train/fox"])
def test_a_dangling_link_is_named(link, tmp_path):
    write_images(tmp_path / "train", count=2)
    (tmp_path / link).symlink_to(tmp_path / "gone")
    with pytest.raises(ConfigError, match=f"{link} is a link to"):
        data.folder(root=str(tmp_path))


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("uint16", 4095), ("int32", 1 << 20)])
def test_an_image_that_would_be_black_or_clipped_is_named(dtype, white, tmp_path):
    Image.fromarray(numpy.linspace(0, white, 16).astype(dtype).reshape(4, 4)).save(path := tmp_path / "a.tiff")
    assert "save it in 8 bits" in images.find_unreadable([str(path)], 1)[str(path)]


def test_odd_exif_is_read_upright(tmp_path):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.new("RGB", (6, 4)).save(path := tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    assert not images.find_unreadable([str(path)], 1) and images.read(str(path)).size == (4, 6)


def test_the_test_split_is_apart_from_the_others(tmp_path):
    write_images(tmp_path)
    plain, found = data.folder(root=str(tmp_path)), data.folder(root=str(tmp_path), test_fraction=0.3)
    assert found.val == plain.val and len(found.test) == 9 and sorted(found.train + found.test) == sorted(plain.train)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_split_beside_the_classes_is_never_trained_on(split, tmp_path):
    write_images(tmp_path, ["cat", "dog"])
    write_images(tmp_path / split, ["cat", "dog"], count=2)
    for keys in ({}, {f"{split}_folder": split}):
        with pytest.raises(ConfigError, match=rf"data\.train_folder=\. data\.{split}_folder={split}"):
            data.folder(root=str(tmp_path), **keys)
    found = data.folder(root=str(tmp_path), train_folder=".", **{f"{split}_folder": split})
    assert found.classes == ["cat", "dog"] and len(getattr(found, split)) == 4
    assert {Path(path).parents[1] for path, _ in found.train} == {tmp_path}
