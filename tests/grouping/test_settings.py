import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import timm
import timm.optim
import timm.scheduler
import torch
import torchvision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize, prune

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.config.option import parse
from hydra_optim.errors import ConfigWarning
from hydra_optim.grouping.display import as_text
from hydra_optim.grouping.options import LayerDecay
from hydra_optim.grouping.scalings import BackboneScaling
from hydra_optim.modules import plain_name
from tests import manual
from tests.helpers import (
    Holder,
    blocks,
    build,
    config,
    give_gradients,
    meta,
    net,
    settings,
    small_vit,
    tensors,
    vit_tiny,
)
from tests.structure.models import VECTORS, Model, linear
from tests.structure.models import blocks as runnable_blocks

RATES = {
    "cls_token": 2.3757e-5,
    "blocks.0.mlp.fc1.weight": 3.1676e-5,
    "blocks.11.mlp.fc1.weight": 7.5e-4,
    "head.weight": 1e-3,
}


def exempt(model, *overrides):
    return {name for name, tensor in tensors(model, *overrides).items() if tensor["weight_decay"] == 0}


@pytest.mark.parametrize("grouping", ["layer_decay", "vit_layer_decay"])
@pytest.mark.parametrize("scheduler", ["none", "ours", "torch", "timm"])
def test_layer_decay_holds_under_any_scheduler(grouping, scheduler):
    optimizer, ours = build(vit_tiny(), f"grouping={grouping}", "schedule=constant")
    step = {
        "none": lambda: lambda: None,
        "ours": lambda: ours.step,
        "torch": lambda: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1).step,
        "timm": lambda: lambda s=timm.scheduler.CosineLRScheduler(optimizer, 10**9): s.step(1),  # noqa: B008
    }[scheduler]()
    for _ in range(3):
        found = settings(optimizer)
        assert {name: found[name][0] for name in RATES} == pytest.approx(RATES, rel=1e-4)
        optimizer.step(), step()


def test_groups_are_few_named_and_begin_with_the_head():
    groups = build(vit_tiny(), "grouping=vit_layer_decay")[0].param_groups
    assert len(groups) == len({group["name"] for group in groups}) == 28
    assert (groups[0]["param_names"], groups[0]["lr"], groups[0]["weight_decay"]) == (
        ["head.weight"],
        1e-3,
        0.05,
    )
    assert not any("lr_scale" in group for group in groups)
    assert len(build(vit_tiny(), "optimizer=sgd")[0].param_groups) == 1  # no decay to be exempt from
    assert len(build(vit_tiny(), "grouping=layer_decay", "grouping.min_scale=0.5")[0].param_groups) == 8


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "resnet18", "beit_base_patch16_224"]
)
def test_no_decay_is_timms(name):
    model = meta(timm.create_model, name)
    theirs = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.05).param_groups
    spared = {p for group in theirs if not group["weight_decay"] for p in group["params"]}
    assert exempt(model) == {name for name, p in model.named_parameters() if p in spared}


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, 4, 1))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "scale fc.bias odd.weight odd.bias own.gain"),
        ("grouping=none", ""),
        ("grouping.exempt_bias=false", "scale odd.weight odd.bias own.gain"),
        ("grouping.exempt_norm=false", "scale fc.bias"),
        ("grouping=none grouping.exempt_bias=true", "fc.bias odd.bias"),
        ("grouping=none grouping.exempt_norm=true", "odd.weight odd.bias own.gain"),
        ("grouping=none grouping.exempt_keywords=[gai,fc.w]", "own.gain fc.weight"),
    ],
)
def test_exemption_keys(overrides, expected):
    model = Holder(scale=nn.Parameter(torch.ones(4)), fc=nn.Linear(4, 4), odd=nn.LayerNorm((4, 4)), own=OwnRMSNorm())
    assert exempt(model, *overrides.split()) == set(expected.split())


def test_keywords_in_one_string_are_split_at_spaces():
    assert exempt(net(), "grouping=none", "grouping.exempt_keywords='0.w 5.b'") == {"0.weight", "5.bias"}


def test_hints_are_relative_to_their_module():
    class Hinting(Holder):
        def no_weight_decay(self):
            return {"a", "b.weight", "c*", "absent"}

        def no_weight_decay_keywords(self):
            return {"table"}

    def linears(*names):
        return {name: nn.Linear(2, 2, bias=False) for name in names}

    model = Holder(table=Hinting(**linears("a", "ab", "b", "cd", "my_table")), **linears("a"))
    assert exempt(model) == {f"table.{name}.weight" for name in ("a", "b", "cd", "my_table")}
    assert not exempt(model, "grouping.exempt_hinted=false")


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, DistributedDataParallel, checkpoint_wrapper])
def test_wrappers_change_nothing(wrap, one_rank):
    model, expected = small_vit(), tensors(small_vit(), "grouping=layer_decay")
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    assert tensors(wrap(model), "grouping=layer_decay") == expected


def test_a_users_own_module_called_module_keeps_its_name():
    assert "module.0.weight" in tensors(Holder(module=net()))


def test_backbone_head():
    for model, prefix, head in [
        (Holder(backbone=vit_tiny(num_classes=0), fc=nn.Linear(4, 4)), "backbone.", "fc.weight"),
        (vit_tiny(), "", "head.weight"),
        (Holder(net=vit_tiny()), "net.", "net.head.weight"),
    ]:
        found = settings(build(model, "grouping=backbone_head")[0])
        assert found[f"{prefix}norm.weight"] == found[f"{prefix}pos_embed"] == (1e-4, 0)
        assert (found[f"{prefix}blocks.0.attn.qkv.weight"], found[head]) == ((1e-4, 0.05), (1e-3, 0.05))


def test_backbone_head_refuses_to_guess():
    with pytest.raises(ConfigError, match=r"Set grouping\.backbone"):
        build(net(), "grouping=backbone_head")
    bert_like = Holder(bert=Holder(embeddings=nn.Embedding(4, 4), encoder=nn.Linear(4, 4)), fc=nn.Linear(4, 4))
    with pytest.raises(ConfigError, match=r"grouping.backbone=\[bert\]"):
        build(bert_like, "grouping=backbone_head")
    with pytest.raises(ConfigError, match="leaves no head"):
        build(net(), "grouping=backbone_head", "grouping.backbone=*")


def test_a_tied_tensor_is_in_one_group_and_moves_once():
    model = Holder(embed=nn.Embedding(4, 4), out=nn.Linear(4, 4, bias=False))
    model.out.weight = model.embed.weight
    before = model.out.weight.detach().clone()
    optimizer, _ = build(model, "optimizer=sgd", "+grouping.rules={a:{match:out,lr_mult:2}}")
    give_gradients(model, 0)
    optimizer.step()
    assert [group["param_names"] for group in optimizer.param_groups] == [["embed.weight"]]
    torch.testing.assert_close(model.out.weight, before - 0.2 * model.out.weight.grad)


@pytest.mark.filterwarnings("ignore")
def test_fsdp1_is_refused(one_rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    with pytest.raises(ConfigError, match=r"FSDP1.*flattened"):
        build(FullyShardedDataParallel(net(), device_id=torch.device("cpu")))


def test_lazy_modules_are_refused():
    with pytest.raises(ConfigError, match="forward pass"):
        build(nn.LazyLinear(3))


def test_rules_combine_setting_by_setting():
    rules = (
        "{fast:{match:head.*,lr_mult:10},fixed:{match:blocks.0,lr:0.5},half:{ndim:1,exclude:norm,lr_mult:0.5},"
        "norms:{module_type:layernorm,match:'re:^blocks\\.1\\.',weight_decay:0.2,options:{betas:[0.5,0.6]}}}"
    )
    optimizer, _ = build(vit_tiny(), "grouping=layer_decay", f"+grouping.rules={rules}")
    found = settings(optimizer)
    assert (found["head.weight"], found["head.bias"]) == ((1e-2, 0.05), (5e-3, 0))
    assert (found["blocks.0.mlp.fc1.weight"], found["blocks.0.mlp.fc1.bias"]) == ((0.5, 0.05), (0.25, 0))
    assert found["blocks.1.norm1.weight"] == (pytest.approx(0.5e-3 * 0.75**11), 0.2)
    assert found["blocks.10.norm1.weight"][1] == 0
    assert found["norm.weight"] == (7.5e-4, 0)
    special = [group for group in optimizer.param_groups if group["betas"] == (0.5, 0.6)]
    assert [len(group["params"]) for group in special] == [4]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "+grouping.rules={a:{match:head,lr:1},b:{ndim:2,lr:2}}",
            r"rules.a sets lr=1.*rules.b sets lr=2.*head.weight",
        ),
        ("+grouping.rules={a:{match:head,options:{eps:1}},b:{ndim:2,options:{eps:2}}}", "options.eps"),
        ("+grouping.rules={a:{match:haed,lr:1}}", "matches no parameter. The nearest names are head"),
        ("+grouping.rules={a:{match:head,ndim:3,lr:1}}", "none meets all"),
        ("+grouping.rules={a:{module_type:Linaer,lr:1}}", "Did you mean Linear"),
        ("+grouping.rules={a:{match:head}}", "sets nothing"),
        ("+grouping.rules={a:{lr:1}}", "has no condition"),
        (
            "+grouping.rules={a:{match:head,options:{momentum:0.5}}}",
            "momentum can't be set for one group of adamw",
        ),
        ("+grouping.rules={a:{match:head,options:{betas:[2,2]}}}", "below 1"),
        ("+grouping.rules={a:{match:head,lr:1},b:{match:head,freeze:true}}", "only frozen parameters"),
        ("grouping.freeze='re:('", "not a regular expression"),
        ("grouping.freeze=fc1", "nearest names are blocks.0.mlp.fc1"),
        ("grouping.exempt_keywords=pos_embd", "nearest names are pos_embed"),
    ],
)
def test_wrong_rules_and_patterns(override, message):
    with pytest.raises(ConfigError, match=message):
        hydra_optim.plan(config(override), vit_tiny())


def test_without_strict_a_miss_warns():
    with pytest.warns(ConfigWarning, match="matches no parameter"):
        build(net(), "grouping.freeze=nothing", "grouping.strict=false")


def test_a_rule_can_leave_out_a_kind_of_module():
    rule = "+grouping.rules={biases:{match:'*.bias',exclude_module_type:LayerNorm,lr_mult:2}}"
    found = settings(build(vit_tiny(), rule)[0])
    assert [found[name][0] for name in ("head.bias", "norm.bias", "head.weight")] == [2e-3, 1e-3, 1e-3]


def test_a_modules_path_takes_only_what_is_under_it():
    model = vit_tiny()
    spare = "+grouping.rules={norms:{module_type:LayerNorm,freeze:false}}"
    optimizer, _ = build(model, "grouping.freeze=blocks.1", spare)
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {f"blocks.1.{name}" for name, _ in model.blocks[1].named_parameters() if "norm" not in name}
    assert frozen.isdisjoint(settings(optimizer))


def test_freezing_must_come_before_ddp(one_rank):
    cfg = config("grouping.freeze=0", "schedule=constant")
    with pytest.raises(ConfigError, match=r"hydra_optim\.freeze"):
        hydra_optim.build(cfg, DistributedDataParallel(net()))
    hydra_optim.freeze(cfg, model := net())
    assert "0.weight" not in settings(hydra_optim.build(cfg, DistributedDataParallel(model))[0])


def test_a_plan_explains_itself_and_changes_nothing():
    model = vit_tiny()
    cfg = config("grouping=layer_decay", "grouping.freeze=blocks.0", "+grouping.rules={a:{match:head,lr:1}}")
    cfg["grouping"]["rules"]["<b>"] = cfg["grouping"]["rules"].pop("a")
    before = copy.deepcopy(cfg)
    plan = hydra_optim.plan(cfg, model)
    assert all(p.requires_grad for p in model.parameters()) and cfg == before
    assert "level 0 of 13 (by group_matcher); no decay: named by the model's no_weight_decay" in plan.explain(
        "pos_embed"
    )
    assert "frozen: grouping.freeze=blocks.0" in plan.explain("blocks.0.*.bias")
    assert "Frozen: 12 parameters (444,864 elements): blocks.0." in str(plan)
    assert "head+&lt;b&gt;" in plan._repr_html_()
    stored = json.loads(json.dumps(plan.to_dict()))
    optimizer, _ = hydra_optim.build(cfg, model, total_steps=10)
    assert [(g["name"], g["lr"]) for g in stored["groups"]] == [(g["name"], g["lr"]) for g in optimizer.param_groups]
    with pytest.raises(ConfigError, match="pos_embed"):
        plan.explain("pos_embd")


def test_roles():
    roles = {name: tensor["role"] for name, tensor in tensors(vit_tiny()).items()}
    assert (roles["patch_embed.proj.weight"], roles["head.weight"], roles["pos_embed"]) == (
        "embedding",
        "head",
        "other",
    )
    assert {name for name, role in roles.items() if role == "hidden"} == {
        f"blocks.{at}.{layer}.weight" for at in range(12) for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    }


def test_an_optional_rule_may_select_nothing():
    rule = "+grouping.rules={a:{match:absent,role:head,lr_mult:5,optional:true}}"
    assert tensors(net(), rule) == tensors(net())


def test_one_learning_rate_for_backbone_and_head_needs_no_backbone():
    found = tensors(net(), "grouping=backbone_head", "grouping.backbone_lr_mult=1")
    assert {parameter["lr"] for parameter in found.values()} == {1e-3}


def test_a_detectors_output_layers_are_heads():
    found = tensors(meta(torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn, weights_backbone=None))
    assert {found[f"roi_heads.box_predictor.{name}.weight"]["role"] for name in ("cls_score", "bbox_pred")} == {"head"}


def test_a_parameter_can_mark_itself_as_exempt():
    model = Holder(A_log=nn.Parameter(torch.ones(4, 4)), fc=nn.Linear(4, 4, bias=False))
    model.A_log._no_weight_decay = True
    assert (exempt(model), exempt(model, "grouping.exempt_hinted=false")) == ({"A_log"}, set())


class Marking(nn.Module):
    def __init__(self):
        super().__init__()
        self.A_log = nn.Parameter(torch.ones(4, 4))
        self.A_log._no_weight_decay = True


def test_marks_outlive_sharding_or_their_loss_is_an_error(one_rank):
    model = Holder(mixer=Marking(), gate=nn.Linear(4, 4, bias=False), fc=nn.Linear(4, 4, bias=False))
    model.gate.weight._no_weight_decay = True
    hydra_optim.freeze(config(), model)
    found = settings(build(fully_shard(copy.deepcopy(model)))[0])
    assert {name: decay for name, (_, decay) in found.items()} == {
        "mixer.A_log": 0,
        "gate.weight": 0,
        "fc.weight": 0.05,
    }
    with pytest.raises(ConfigError, match=r"mixer \(Marking\) marks parameters.*hydra_optim\.freeze"):
        build(fully_shard(Holder(mixer=Marking())))


def test_a_projection_called_embedding_is_head_if_the_flow_says_so():
    model = Model("encoder embedding", encoder=runnable_blocks(), embedding=linear())
    plan = hydra_optim.plan(config("grouping=backbone_head"), model, example_inputs=VECTORS)
    assert {entry.name for entry in plan.entries if entry.lr == 1e-3} == {"embedding.weight", "embedding.bias"}


def test_with_an_example_the_embeddings_that_feed_the_encoder_are_backbone():
    parts = {"embed": nn.Embedding(9, 8), "encoder": runnable_blocks(), "pos_embed": nn.Parameter(torch.zeros(8))}
    model = Model("embed pos_embed encoder fc", **parts, fc=linear())
    plan = hydra_optim.plan(config("grouping=backbone_head"), model, example_inputs=torch.tensor([[1, 2]]))
    assert {entry.name for entry in plan.entries if entry.lr == 1e-3} == {"fc.weight", "fc.bias"}


def test_scalings_compose():
    @dataclass
    class Both(LayerDecay):
        def scalings(self):
            return [*super().scalings(), BackboneScaling(["blocks"], 0.1, None)]

    keys = parse(Both, {"layer_decay": 0.5, "rules": {"a": {"match": "blocks.0", "lr_mult": 3}}})
    described = keys.plan(small_vit(), 1.0, 0.0).to_dict()["tensors"]["blocks.0.attn.qkv.weight"]
    assert described["lr"] == pytest.approx(0.25 * 0.1 * 3)
    assert [reason.split()[0] for reason in described["reasons"]] == ["level", "decay", "backbone:", "learning"]


@pytest.mark.parametrize("grouping", ["layer_decay", "vit_layer_decay"])
@pytest.mark.parametrize(
    "rename", [lambda *place: parametrize.register_parametrization(*place, nn.Identity()), prune.identity]
)
def test_pruning_and_parametrizations_change_nothing(grouping, rename):
    def values(model):
        found = tensors(model, f"grouping={grouping}", "+grouping.rules={a:{match:head.weight,lr_mult:2}}")
        return {plain_name(name): (one["lr"], one["weight_decay"], one["role"]) for name, one in found.items()}

    model = small_vit()
    for module, name in ((model, "pos_embed"), (model.head, "weight"), (model.blocks[0].norm1, "weight")):
        rename(module, name)
    assert "pos_embed" not in dict(model.named_parameters())
    assert values(model) == values(small_vit())


def test_a_plan_of_the_first_release_still_prints():
    stored = json.loads((Path(__file__).parents[1] / "stored/version_1/optimizer.lr=0.01/plan.json").read_text())
    assert f"in {len(stored['groups'])} group(s)." in as_text(stored)


def test_the_manuals_example_prints_what_the_manual_shows(capsys):
    manual.run("groupings.md", "plan")
    assert capsys.readouterr().out in (Path(__file__).parents[2] / "docs/groupings.md").read_text(encoding="utf-8")


def test_a_rule_named_like_a_numbered_group_loses_no_parameter():
    model = meta(torchvision.models.resnet18)
    cfg = config("grouping=no_decay", "grouping.bn_weight_decay=1e-5")
    cfg["grouping"]["rules"] = {
        "stage": {"match": "layer1", "lr_mult": 0.1},
        "stage_2": {"match": "layer2", "lr_mult": 0.5},
    }
    found = settings(hydra_optim.build(cfg, model, total_steps=9)[0])
    assert found.keys() == dict(model.named_parameters()).keys()
    assert (found["layer1.0.bn1.weight"], found["layer2.0.conv1.weight"]) == ((1e-4, 1e-5), (5e-4, 0.05))


def groups_with_clashing_names(model, lr, weight_decay):
    names = ["a_2", "a", "a"]
    return [{"params": layer.parameters(), "name": names[at], "lr": at + 1} for at, layer in enumerate(model)]


def test_a_users_groups_stay_apart_whatever_their_names():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    cfg = {**config(), "grouping": {"_target_": f"{__name__}.groups_with_clashing_names"}}
    optimizer, _ = hydra_optim.build(cfg, model, total_steps=9)
    assert [(group["name"], group["lr"]) for group in optimizer.param_groups] == [("a_2", 1), ("a", 2), ("a_3", 3)]


def test_one_learning_rate_for_backbone_and_head_is_used_where_no_backbone_is_found():
    found = tensors(net(), "grouping=backbone_head", "grouping.backbone_lr_mult=0.5", "grouping.head_lr=5e-4")
    assert {tensor["lr"] for tensor in found.values()} == {5e-4}


@pytest.mark.parametrize("stem", ["pos_embed", "embed"])
def test_a_likely_stem_beside_the_encoder_is_named_with_a_line_that_fixes_it(stem):
    part = nn.Parameter(torch.zeros(1, 3, 4)) if stem == "pos_embed" else nn.Embedding(9, 4)
    model = Holder(encoder=blocks(2), **{stem: part}, fc=nn.Linear(4, 2))
    fix = f"grouping.backbone=[{stem},encoder]"
    with pytest.raises(ConfigError, match=re.escape(fix)):
        tensors(model, "grouping=backbone_head")
    found = tensors(model, "grouping=backbone_head", fix)
    assert [name for name, tensor in found.items() if tensor["lr"] == 1e-3] == ["fc.weight", "fc.bias"]


def test_a_backbone_pattern_that_layer_decay_cannot_number_is_named():
    encoder = Holder(embed=nn.Embedding(9, 4), blocks=blocks(2))
    model = Holder(cls_token=nn.Parameter(torch.zeros(1, 1, 4)), encoder=encoder, fc=nn.Linear(4, 2))
    with pytest.raises(ConfigError, match="selects cls_token, but only whole modules"):
        tensors(model, "grouping=layer_decay", "grouping.backbone=[encoder,cls_token]")


def test_a_classifier_with_norm_in_its_name_is_decayed():
    class L2NormClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3, 4))

    assert tensors(Holder(fc=L2NormClassifier()))["fc.weight"]["weight_decay"] == 0.05


def test_muon_leaves_the_magnitude_of_weight_norm_to_adamw():
    hidden = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    found = tensors(nn.Sequential(nn.Linear(4, 4), hidden, nn.Linear(4, 2)), "optimizer=muon")
    assert [name for name, tensor in found.items() if tensor["muon"]] == ["1.parametrizations.weight.original1"]


def test_a_scheduler_of_torchs_that_flattens_the_learning_rates_is_named():
    one_cycle = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 1e-3}
    with pytest.raises(ConfigError, match="undoes the grouping"):
        hydra_optim.build({**config("grouping=layer_decay"), "schedule": one_cycle}, small_vit(), total_steps=9)
    hydra_optim.build({**config("grouping=no_decay"), "schedule": one_cycle}, small_vit(), total_steps=9)
