import functools
import re

import pytest
import timm
import timm.optim
import torch
import torchvision
from torch import nn

from hydra_optim import ConfigError
from tests.helpers import Block, Holder, blocks, levels, meta, tensors, vit_tiny
from tests.structure.models import in_zoo_but


@functools.cache
def smallest(family):
    small = ("atto", "femto", "pico", "nano", "tiny", "xxs", "small", "18", "b0", "_s")
    return min(timm.list_models(module=family), key=lambda name: (not any(s in name for s in small), len(name), name))


def rates(model, prefix=""):
    found = tensors(model, "grouping=layer_decay")
    return {name.removeprefix(prefix): t["lr"] for name, t in found.items() if name.startswith(prefix)}


def assert_blocks(found, pattern, stem, head, count):
    """Each match of `pattern` is one level, in order; what `stem` matches is 0, and what `head` matches the top."""
    paths = list(dict.fromkeys(match[0] for name in found if (match := re.match(pattern + r"\.", name))))
    assert len(paths) == count
    last = 0
    for name, level in found.items():
        if match := re.match(pattern + r"\.", name):
            assert level == (last := paths.index(match[0]) + 1), name
        elif re.match(stem, name):
            assert level == 0, name
        elif re.match(head, name):
            assert level == len(paths) + 1, name
        else:
            assert 0 < last < len(paths) and level in (last, last + 1), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", in_zoo_but(["vision_transformer", "resnet", "vgg"], timm.list_modules()))
def test_each_family_of_timm(family):
    model = meta(timm.create_model, smallest(family), num_classes=10)
    ours = rates(model)
    assert len(set(ours.values())) > 3
    if hasattr(model, "group_matcher"):
        groups = timm.optim.param_groups_layer_decay(model, layer_decay=0.75)
        scales = {p: group["lr_scale"] for group in groups for p in group["params"]}
        # A few encoders have no classifier to give timm a head level; we always leave room for one.
        room = 1 if max(ours.values()) == 1e-3 else 0.75
        assert room == 1 or not any("head" in name for name in ours)
        assert ours == pytest.approx({name: 1e-3 * room * scales[p] for name, p in model.named_parameters()})
    assert rates(Holder(backbone=Holder(net=model), fc=nn.Linear(2, 2)), "backbone.net.") == ours
    assert rates(torch.compile(model)) == ours
    headless = rates(meta(timm.create_model, smallest(family), num_classes=0))
    assert all(ours.get(name, rate) == rate for name, rate in headless.items() if rate is not None)


@pytest.mark.parametrize(
    ("name", "pattern", "stem", "head", "count"),
    in_zoo_but(
        ["resnet50", "swin_t", "vgg11", "googlenet"],
        [
            ("resnet50", r"layer\d\.\d", "conv1|bn1", "fc", 16),
            ("vit_b_16", r"encoder.layers.\w+", "class_token|conv_proj|encoder.pos", "encoder.ln|heads", 12),
            ("swin_t", r"features.[1357]\.\d", r"features.0", "norm|head", 12),
            ("convnext_tiny", r"features.[1357]\.\d", "features.0", "classifier", 18),
            ("efficientnet_b0", r"features.[1-7]\.\d", "features.0", "features.8|classifier", 16),
            ("efficientnet_v2_s", r"features.[1-6]\.\d+", "features.0", "features.7|classifier", 40),
            ("mobilenet_v3_small", r"features.([1-9]|1[01])", "features.0", "features.12|classifier", 11),
            (
                "densenet121",
                r"features.denseblock\d.\w+",
                "features.(conv|norm)0",
                "features.norm5|classifier",
                58,
            ),
            ("regnet_y_400mf", r"trunk_output.block\d.block\d-\d", "stem", "fc", 16),
            ("maxvit_t", r"blocks.\d.layers.\d", "stem", "classifier", 11),
            ("shufflenet_v2_x0_5", r"stage\d.\d", "conv1", "conv5|fc", 16),
            ("mnasnet0_5", r"layers.([89]|1[0-3])\.\d", r"layers.[0-7]\.", "layers.1[45]|classifier", 16),
            ("squeezenet1_1", r"features.([3-9]|1\d)", "features.0", "classifier", 8),
            ("vgg11", r"features.([3-9]|1\d)", "features.0", "classifier", 7),
            ("googlenet", r"inception\w+", "conv", "aux|fc", 9),
            ("mvit_v1_b", r"blocks.\d+", "conv_proj|pos_encoding", "norm|head", 16),
            ("deeplabv3_resnet50", r"backbone.layer\d\.\d", "backbone.(conv|bn)1", "classifier", 16),
            (
                "fasterrcnn_resnet50_fpn",
                r"backbone.body.layer\d\.\d",
                "backbone.body.(conv|bn)1",
                "backbone.fpn|rpn|roi",
                16,
            ),
        ],
    ),
)
def test_torchvision(name, pattern, stem, head, count):
    keys = {"weights_backbone": None} if "_resnet50" in name else {"init_weights": False} if "goog" in name else {}
    make = torchvision.models.get_model
    model = make(name) if "regnet" in name else meta(make, name, **keys)
    assert_blocks(levels(model), pattern, stem, head, count)


@pytest.mark.parametrize(
    ("name", "pattern", "stem", "count"),
    in_zoo_but(
        ["convnext_atto", "halonet26t"],
        [
            ("swin_tiny_patch4_window7_224", r"layers_\d.blocks.\d", "patch_embed", 12),
            ("convnext_atto", r"stages_\d.blocks.\d", "stem", 12),
            ("resnet18", r"layer\d.\d", "conv1|bn1", 8),
            ("res2net50d", r"layer\d.\d", "conv1|bn1", 16),
            ("regnety_040", r"s\d.b\d+", "stem", 22),
            ("efficientnet_b0", r"blocks.\d.\d", "conv_stem|bn1", 16),
            ("fastvit_s12", r"stages_\d.blocks.\d", "stem", 12),
            ("efficientvit_m0", r"stages_\d.blocks.\d", "patch_embed", 6),
            ("mambaout_tiny", r"stages_\d.blocks.\d", "stem", 18),
            ("halonet26t", r"stages_\d.\d", "stem", 8),
            ("xception41", r"blocks_\d+", "stem", 13),
        ],
    ),
)
def test_features_only(name, pattern, stem, count):
    assert_blocks(levels(meta(timm.create_model, name, features_only=True)), pattern, stem, "$^", count)


def microsoft_swin(version):
    """timm's Swin, laid out as Microsoft's: each merging layer ends the stage before."""
    model = meta(timm.create_model, {1: "swin_tiny_patch4_window7_224", 2: "swinv2_tiny_window8_256"}[version])
    stages = [
        Holder(blocks=nn.ModuleList(stage.blocks), downsample=model.layers[at + 1].downsample if at < 3 else None)
        for at, stage in enumerate(model.layers)
    ]
    tokens = {name: nn.Parameter(torch.zeros(1, 1, 96)) for name in ("absolute_pos_embed", "mask_token")}
    parts = {"patch_embed": model.patch_embed, "layers": nn.ModuleList(stages), "norm": model.norm}
    return model, Holder(**tokens, **parts, head=model.head.fc)


def swin_summary(model):
    found = levels(model, "grouping=swin_layer_decay")
    return [level for name, level in found.items() if name.endswith("reduction.weight")], max(found.values())


@pytest.mark.parametrize("version", [1, 2])
def test_both_layouts_of_swin_get_simmims_numbers(version):
    timms, microsofts = microsoft_swin(version)
    assert swin_summary(timms) == swin_summary(microsofts) == ([2, 4, 10], 13)
    found = levels(Holder(encoder=microsofts, decoder=nn.Conv2d(8, 8, 1)), "grouping=swin_layer_decay")
    assert_blocks(found, r"encoder.layers.\d.blocks.\d", "encoder.(abs|mask|patch)", "encoder.(norm|head)|decoder", 12)


@pytest.mark.parametrize("name", ["swin_t", "swin_v2_t"])
def test_torchvisions_swins(name):
    assert swin_summary(meta(torchvision.models.get_model, name)) == ([2, 4, 10], 13)


@pytest.mark.parametrize(("depths", "expected"), [((1, 1), ([1], 3)), ((1, 2, 1), ([1, 3], 5)), ((2,), ([], 3))])
def test_shallow_swins(depths, expected):
    heads = (3,) * len(depths)
    assert (
        swin_summary(meta(timm.create_model, "swin_tiny_patch4_window7_224", depths=depths, num_heads=heads))
        == expected
    )


def test_vit_numbering_under_a_detector():
    vit = vit_tiny(num_classes=0, reg_tokens=2, pre_norm=True)
    vit.blocks[2].residual = Holder(conv1=nn.Conv2d(4, 4, 1), conv2=nn.Conv2d(4, 4, 1))
    neck = {f"simfp_{at}": nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3)) for at in (2, 3, 4)}
    text = Holder(embedding=nn.Embedding(4, 4), head_layers=blocks(2))
    model = Holder(backbone=Holder(**neck, net=vit), roi_heads=Holder(text_decoder=text))
    found = levels(model, "grouping=vit_layer_decay")
    block, head = r"backbone.net.blocks.\d+(?=\.(?!residual))", "backbone.(simfp|net.norm|.*residual)|roi"
    assert_blocks(found, block, r"backbone.net.\w+_(token|embed)", head, 12)


def test_torchvisions_vit():
    model = meta(torchvision.models.vit_b_16)
    assert levels(model, "grouping=vit_layer_decay") == levels(model)


@pytest.mark.parametrize("depth", [1, 2])
def test_shallow_vits(depth):
    found = levels(vit_tiny(depth=depth), "grouping=vit_layer_decay")
    assert (found["cls_token"], found["blocks.0.norm1.bias"], found["norm.bias"]) == (0, 1, depth + 1)


@pytest.mark.parametrize(
    ("name", "asked", "fitting"),
    [
        ("swin_tiny_patch4_window7_224", "vit_layer_decay", "swin_layer_decay"),
        ("vit_tiny_patch16_224", "swin_layer_decay", "vit_layer_decay"),
        ("resnet18", "vit_layer_decay", "layer_decay"),
        ("convnext_atto", "vit_layer_decay", "layer_decay"),
        ("convnext_atto", "swin_layer_decay", "layer_decay"),
    ],
)
def test_the_wrong_kind_of_model_names_the_option_that_fits(name, asked, fitting):
    with pytest.raises(ConfigError, match=f"Use grouping={fitting}"):
        levels(meta(timm.create_model, name), f"grouping={asked}")


def test_layers_declared_apart_from_their_stages():
    stem_and_joins = nn.ModuleList(nn.Conv2d(4, 4, 2) for _ in range(3))
    stages = nn.ModuleList(nn.Sequential(Block(), Block()) for _ in range(3))
    found = levels(Holder(downsample_layers=stem_and_joins, stages=stages, head=nn.Linear(4, 4)))
    assert [found[f"downsample_layers.{at}.weight"] for at in range(3)] == [0, 3, 5]


def test_experts_and_attention_heads_are_no_blocks():
    class Mixture(Holder):
        pass

    def mixture():
        experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(4))
        return Mixture(norm=nn.LayerNorm(4), gate=nn.Linear(4, 4), mlps=experts)

    model = Holder(
        fc=nn.Linear(4, 4), net=Holder(embed=nn.Embedding(4, 4), h=nn.ModuleList(mixture() for _ in range(3)))
    )
    assert_blocks(levels(model), r"net.h.\d", "net.embed", "fc", 3)


def test_a_head_declared_first_and_an_embedding_declared_last():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 3)
    model = Holder(classifier=nn.Linear(4, 2), encoder=encoder, lookup=nn.Embedding(9, 4))
    assert_blocks(levels(model), r"encoder.layers.\d", "lookup", "classifier", 3)


def test_unclear_structure_is_an_error_whose_fix_works():
    model = Holder(embed=nn.Embedding(9, 4), core=nn.Transformer(4, 2, 2, 3, batch_first=True), fc=nn.Linear(4, 4))
    with pytest.raises(ConfigError, match=r"several runs.*Pass example_inputs"):
        levels(model)
    halves = "grouping=layer_decay", "grouping.backbone=[core.encoder,core.decoder]"
    with pytest.raises(ConfigError, match=r"blocks but no stem, so embed\.weight would train"):
        levels(model, *halves)
    found = levels(model, *halves, "grouping.freeze=embed")
    assert [found[f"core.{side}.layers.1.linear1.bias"] for side in ("encoder", "decoder")] == [2, 2]
    listed = levels(model, "grouping=layer_decay", "grouping.layers=[embed,core.encoder,[core.decoder.layers]]")
    assert [listed[name] for name in ("embed.weight", "core.encoder.norm.bias", "fc.bias")] == [0, 1, 3]


def test_overlapping_layers_are_an_error():
    with pytest.raises(ConfigError, match=r"blocks\.10"):
        levels(vit_tiny(), "grouping=layer_decay", "grouping.layers=[blocks.1*,blocks.10]")


def test_a_network_is_not_taken_for_a_stem():
    with pytest.raises(ConfigError, match="too many for a stem"):
        levels(meta(torchvision.models.get_model, "ssd300_vgg16", weights_backbone=None))


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))])
def test_no_depth_is_never_one_flat_rate(model):
    with pytest.raises(ConfigError, match="found no repeated blocks"):
        levels(model)
