import argparse
import os
import re

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

from hydra_optim import ConfigError
from hydra_optim.train.weights import load_weights
from tests.commands import checkpoint, train
from tests.helpers import EXACT, Tiny, assert_same_weights, small_swin, small_vit
from tests.train.support import SMALL

CLASSES = list("abcd")


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda w: w,
        lambda w: {"model": w, "args": argparse.Namespace(lr=1), "max_accuracy": numpy.float64(0.8)},
        lambda w: {"state_dict": prefixed("module._orig_mod.", w)},
        lambda w: {
            "model": {
                **prefixed("encoder.", w),
                "decoder.0.weight": torch.ones(1),
                "mask_token": torch.ones(1),
            }
        },
        None,
    ],
)
def test_weights_as_they_are_published(pack, tmp_path):
    source, model, path = small_vit(1), small_vit(2), tmp_path / ("w.pth" if pack else "w.safetensors")
    torch.save(pack(source.state_dict()), path) if pack else safetensors.torch.save_file(source.state_dict(), path)
    load_weights(model, str(path), CLASSES)
    assert_same_weights(model, source, **EXACT)


def test_microsofts_swin_goes_through_timms_filter(tmp_path):
    source, model = small_swin(), small_swin()
    for parameter in source.parameters():
        parameter.data.normal_()
    renamed = {
        re.sub(r"layers.1.downsample", "layers.0.downsample", name): t for name, t in source.state_dict().items()
    }
    torch.save(
        {"model": prefixed("encoder.", {n: t for n, t in renamed.items() if "head" not in n})},
        tmp_path / "w.pth",
    )
    load_weights(model, str(tmp_path / "w.pth"), CLASSES)
    assert_same_weights(model.layers, source.layers, **EXACT)
    assert_same_weights(model.head, small_swin().head, **EXACT)


def test_a_head_for_other_classes_is_new(tmp_path):
    source, model = small_vit(1), small_vit(2)
    source.reset_classifier(7)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    load_weights(model, str(tmp_path / "w.pt"), CLASSES)
    assert_same_weights(model.blocks, source.blocks, **EXACT)
    assert_same_weights(model.head, small_vit(2).head, **EXACT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda w: {n: t for n, t in w.items() if n != "blocks.1.norm1.bias"},
            r"leaves 1 .*blocks.1.norm1.bias",
        ),
        (lambda w: {**w, "norm.weight": torch.ones(3)}, r"norm.weight is \(3,\) there"),
        (lambda w: {**prefixed("student.", w), **prefixed("teacher.", w)}, "twice"),
        (lambda w: {**w, "blocks.2.norm1.weight": torch.ones(16)}, r"no place for \(blocks.2.norm1.weight"),
        (lambda w: {**w, "blocks.0.ls1.gamma": torch.ones(16)}, "no place for"),
        (lambda w: {**w, "norm_pre.weight": torch.ones(16)}, "no place for"),
        (lambda w: {**w, "register_tokens": torch.ones(1, 4, 16)}, "no place for"),
        (lambda w: {"epoch": 3}, "holds no weights"),
    ],
)
def test_a_trunk_that_differs_is_an_error(change, message, tmp_path):
    torch.save(change(small_vit().state_dict()), tmp_path / "w.pt")
    with pytest.raises(ConfigError, match=message):
        load_weights(small_vit(), str(tmp_path / "w.pt"), CLASSES)


def test_further_layers_of_a_sequential_are_not_dropped(tmp_path):
    def layers(count):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))

    torch.save(layers(4).state_dict(), tmp_path / "w.pt")
    with pytest.raises(ConfigError, match=r"no place for \(3.weight"):
        load_weights(layers(3), str(tmp_path / "w.pt"), CLASSES)


def test_what_only_pretraining_used_is_left_out(tmp_path):
    """As from MAE: fine-tuning pools the tokens, and has a new norm after that."""
    source, model = small_vit(1), small_vit(2)
    model.norm, model.fc_norm = nn.Identity(), nn.LayerNorm(16)
    others = ("mask_token", "patch_embed.mask_token", "decoder_blocks.0.weight", "head.mlp.weight", "aux_head.weight")
    index = {"blocks.0.attn.relative_position_index": torch.arange(4)}
    torch.save({**source.state_dict(), **dict.fromkeys(others, torch.ones(1)), **index}, tmp_path / "w.pt")
    load_weights(model, str(tmp_path / "w.pt"), CLASSES)
    assert_same_weights(model.blocks, source.blocks, **EXACT)


def test_our_own_checkpoint_keeps_its_head_only_for_the_same_classes(tmp_path):
    train(tmp_path, *SMALL)
    saved, same, other = checkpoint(tmp_path, "best.pt")["model"], Tiny(10), Tiny(10)
    load_weights(same, str(tmp_path / "best.pt"), list("0123456789"))
    load_weights(other, str(tmp_path / "best.pt"), list("abcdefghij"))
    torch.testing.assert_close(same.state_dict(), saved, **EXACT)
    assert torch.equal(other.encoder[0].weight, saved["encoder.0.weight"])
    assert not torch.equal(other.fc.weight, saved["fc.weight"])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_file_of_weights_runs_no_code(tmp_path):
    torch.save({"model": Trap(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(ConfigError, match=r"model\.checkpoint=.*could run code"):
        load_weights(Tiny(4), str(tmp_path / "w.pt"), CLASSES)
    assert not (tmp_path / "ran").exists()
