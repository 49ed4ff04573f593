"""mmengine's own builder as an oracle, on a stand-in model. Run as a module, it counts over all published configs.

`make zoo` unpacks the wheels of mmdet, mmsegmentation and mmpretrain into the virtual environment. They can't be
imported without mmcv, so their constructors and schedulers are loaded file by file.
"""

import ast
import contextlib
import copy
import functools
import logging
import math
import os
import re
import sys
import types
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.migration.document import read_document
from hydra_optim.migration.importer import read_recipe
from tests.migration.recipes import config_of

WHEELS = Path(sys.prefix, "openmmlab")
GPUS = 8
_EVERY = 97  # of a long run, the updates that are compared besides those at its start, its end and its changes

_THEIR_CLASSES = {
    "LearningRateDecayOptimizerConstructor": "{project}/engine/optimizers/layer_decay_optimizer_constructor.py",
    "LayerDecayOptimizerConstructor": "mmseg/engine/optimizers/layer_decay_optimizer_constructor.py",
    "LearningRateDecayOptimWrapperConstructor": "mmpretrain/engine/optimizers/layer_decay_optim_wrapper_constructor.py",
    "PolyLRRatio": "mmseg/engine/schedulers/poly_ratio_scheduler.py",
    "Lamb": "mmpretrain/engine/optimizers/lamb.py",
}
_BACKBONE_FILES = {
    "VisionTransformer": "vision_transformer",
    "BEiTViT": "beit",
    "SwinTransformer": "swin_transformer",
    "ConvNeXt": "convnext",
}


def published_configs():
    return sorted(WHEELS.glob("mm*/.mim/configs/**/*.py"))


@functools.cache
def _their_class(name, project):
    """The class itself if a project defines it, and otherwise its name, for mmengine's registry."""
    if name not in _THEIR_CLASSES:
        return name
    mmengine()
    registry = mock.Mock(**{"register_module.return_value": lambda cls: cls})
    stub = types.SimpleNamespace(OPTIM_WRAPPER_CONSTRUCTORS=registry, PARAM_SCHEDULERS=registry, OPTIMIZERS=registry)
    stubs = {f"{package}{part}": stub for package in ("mmdet", "mmseg", "mmpretrain") for part in ("", ".registry")}
    members = {"__name__": name}
    with mock.patch.dict(sys.modules, stubs):
        exec((WHEELS / _THEIR_CLASSES[name].format(project=project)).read_text(encoding="utf-8"), members)
    return members[name]


@functools.cache
def _their_backbone(name):
    """A class with the sizes and the `get_layer_depth` of mmpretrain's backbone, and nothing else."""
    if name not in _BACKBONE_FILES:
        return type(name, (nn.Module,), {})
    tree = ast.parse((WHEELS / f"mmpretrain/models/backbones/{_BACKBONE_FILES[name]}.py").read_text(encoding="utf-8"))
    cls = next(node for node in tree.body if getattr(node, "name", "") == name)
    kept = [node for node in cls.body if isinstance(node, ast.Assign) or getattr(node, "name", "") == "get_layer_depth"]
    members = {}
    exec(compile(ast.Module(kept, []), name, "exec"), {}, members)
    return type(name, (nn.Module,), members)


class DeformableConv(nn.Conv2d):
    """In place of mmcv's, whose child mmengine treats apart."""

    def __init__(self):
        super().__init__(2, 2, 1)
        self.conv_offset = nn.Conv2d(2, 2, 1)


def _put(root, path, part=None):
    """Add `part` at a dotted path, or else one parameter of each kind."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = getattr(root, parent)
    if part is not None:
        return setattr(root, name, part)
    for kind, layer in {"fc": nn.Linear(2, 2), "ln": nn.LayerNorm(2), "gamma": nn.Parameter(torch.ones(2))}.items():
        _put(root, f"{name}.{kind}", layer)


def stand_in(config):
    """A model with every kind of parameter, under every name that the config speaks of."""
    model, wrapper = nn.Module(), config["optim_wrapper"]
    has_levels = "constructor" in wrapper
    if has_levels:
        model.backbone = _backbone(config["model"]["backbone"])
        model.get_layer_depth = lambda name: model.backbone.get_layer_depth(name, "backbone.")
    for name, layer in {"bn": nn.BatchNorm2d(2), "gn": nn.GroupNorm(1, 2), "dw": nn.Conv2d(2, 2, 1, groups=2)}.items():
        _put(model, f"backbone.{name}", layer)
    _put(model, "output")
    if re.search("DCN|dcn_on_last_conv", repr(config.get("model"))):
        _put(model, "output.deformable", DeformableConv())
    keys = list((wrapper.get("paramwise_cfg") or {}).get("custom_keys", ()))
    for key, other in zip(keys, [*keys[1:], *keys[:1]], strict=True):
        _put(model, f"alone.{key.strip('.')}.part")
        _put(model, f"together.{other.strip('.')}.{key.strip('.')}.part")
        if key.rfind(".") == 0 and not has_levels and not hasattr(model, key[1:]):
            _put(model, key[1:], nn.Parameter(torch.ones(1, 2)))
    return model


def _backbone(config):
    name = config["type"].removeprefix("mmpretrain.")
    backbone = _their_backbone(name)()
    sizes = config.get("arch", {"num_layers": config.get("num_layers", 12)})
    if isinstance(sizes, str):
        sizes = (getattr(backbone, "arch_zoo", None) or backbone.arch_settings)[sizes.lower()]
    backbone.depths, backbone.num_layers = sizes.get("depths"), sizes.get("num_layers")
    paths = ["norm3"]
    if name == "ConvNeXt":
        paths += [f"downsample_layers.{stage}" for stage in range(4)]
        paths += [f"stages.{stage}.{block}" for stage, depth in enumerate(backbone.depths) for block in range(depth)]
    elif name == "SwinTransformer":
        paths += [
            "patch_embed",
            *(f"stages.{stage}.blocks.{i}" for stage in range(4) for i in range(sizes["depths"][stage])),
        ]
        for stage in range(3):
            _put(backbone, f"stages.{stage}.downsample.norm", nn.LayerNorm(2))
            _put(backbone, f"stages.{stage}.downsample.reduction", nn.Linear(2, 2))
    else:
        paths += ["patch_embed", *(f"layers.{block}" for block in range(backbone.num_layers))]
        for token in ("cls_token", "mask_token", "pos_embed"):
            _put(backbone, token, nn.Parameter(torch.ones(1, 2)))
    for path in paths:
        _put(backbone, path)
    return backbone


@functools.cache
def mmengine():
    """Imported late, since it loads every optimizer library. bitsandbytes would ask the hub for kernels."""
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import mmengine.optim
    mmengine.MMLogger.get_current_instance().setLevel(logging.ERROR)
    return mmengine


def _their_optimizer(config, model):
    wrapper = {key: value for key, value in copy.deepcopy(config["optim_wrapper"]).items() if key != "loss_scale"}
    wrapper["type"] = "OptimWrapper"  # the one for mixed precision needs a GPU
    wrapper["optimizer"]["type"] = _their_class(wrapper["optimizer"]["type"], None)
    if "constructor" in wrapper:
        wrapper["constructor"] = _their_class(wrapper["constructor"], config["default_scope"])
    ops = types.SimpleNamespace(DeformConv2d=DeformableConv, ModulatedDeformConv2d=DeformableConv)
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(mmengine().optim.optimizer.default_constructor, "mmcv_full_available", lambda: True),
        contextlib.redirect_stdout(None),
    ):
        patch.setitem(sys.modules, "mmcv", ops)
        patch.setitem(sys.modules, "mmcv.ops", ops)
        built = mmengine().optim.build_optim_wrapper(model, wrapper)
    if (scaling := config.get("auto_scale_lr") or {}).get("enable"):
        for group in built.optimizer.param_groups:
            group["lr"] *= GPUS * config["train_dataloader"]["batch_size"] / scaling["base_batch_size"]
    return built


def _schedulers_of(config):
    schedulers = config.get("param_scheduler") or []
    return [schedulers] if isinstance(schedulers, dict) else list(schedulers)


def _batches_an_epoch(config):
    """Few, but so many that what counts iterations is over before anything happens by the epoch."""
    schedulers = _schedulers_of(config)
    iterations = max((each.get("end", 0) for each in schedulers if not each.get("by_epoch", True)), default=0)
    by_epoch = [each for each in schedulers if each.get("by_epoch", True)]
    times = [time for each in by_epoch for time in (each.get("begin"), *each.get("milestones", ())) if time]
    return 2 * math.ceil(iterations / min(times, default=config["train_cfg"].get("max_epochs", 1)) / 2) + 6


@functools.cache
def _their_curves(schedulers, lrs, epochs, per_epoch, batches):
    """Each batch's learning rates, from schedulers that are built and stepped as mmengine's Runner does."""
    groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in lrs]
    optimizer = mmengine().optim.OptimWrapper(torch.optim.SGD(groups, lr=max(lrs)))
    built = []
    for config in ast.literal_eval(schedulers):
        config.setdefault("end", epochs if config.get("by_epoch", True) else batches)
        config["type"] = _their_class(config["type"], None)
        built.append(mmengine().PARAM_SCHEDULERS.build({**config, "optimizer": optimizer, "epoch_length": per_epoch}))
    curves = torch.empty(batches, len(lrs), dtype=torch.float64).numpy()
    for batch in range(batches):
        curves[batch] = [group["lr"] for group in groups]
        for scheduler in built:
            if not scheduler.by_epoch or (batch + 1) % per_epoch == 0:
                scheduler.step()
    return curves


def recipe_of(config):
    scales = (config.get("auto_scale_lr") or {}).get("enable")
    accumulation = config["optim_wrapper"].get("accumulative_counts", 1)
    batch_size = GPUS * config["train_dataloader"]["batch_size"] * accumulation if scales else None
    return read_recipe(config, batch_size=batch_size)


def assert_equals_mmengine(config, recipe):
    """Every parameter's settings, the clip, and the curves of the slowest and the fastest parameter."""
    model, loop = stand_in(config), config["train_cfg"]
    accumulation, per_epoch = config["optim_wrapper"].get("accumulative_counts", 1), _batches_an_epoch(config)
    batches = loop.get("max_iters") or loop["max_epochs"] * per_epoch
    lengths = {"total_steps": batches // accumulation}
    if "max_epochs" in loop:
        lengths["steps_per_epoch"] = per_epoch // accumulation
    assert (recipe.updates or recipe.epochs * per_epoch // accumulation) == lengths["total_steps"]
    optimizer, scheduler = hydra_optim.build(config_of(recipe), model, **lengths)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = _their_optimizer(config, model)

    assert recipe.optimizer.option == type(theirs.optimizer).__name__.lower()
    clip = {key: value for key, value in recipe.clip.keys.items() if value is not None}
    their_clip = {key.replace("clip_", "max_"): value for key, value in (theirs.clip_grad_kwargs or {}).items()}
    assert clip == {key: value for key, value in their_clip.items() if key != "error_if_nonfinite"}
    ours = {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    index_by_lr = {}
    for group in theirs.optimizer.param_groups:
        for parameter in group["params"]:
            index = index_by_lr[group["lr"]] = ours.pop(id(parameter))
            own = {**optimizer.param_groups[index], "lr": optimizer.param_groups[index]["initial_lr"]}
            for key in {"lr", "weight_decay", "momentum", "nesterov", "betas", "eps", "alpha"}.intersection(group):
                assert own[key] == pytest.approx(group[key], rel=1e-9, abs=0), (names[id(parameter)], key)
    assert not ours

    lrs = (min(index_by_lr), max(index_by_lr))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        curves = _their_curves(repr(_schedulers_of(config)), lrs, loop.get("max_epochs"), per_epoch, batches)
    # With accumulation, mmengine's learning rate moves within an update, and ours must lie in that range.
    curves = curves.reshape(-1, accumulation, len(lrs))
    for update in _worth_comparing(curves[:, -1, 1]):
        found = scheduler.lrs_at(update)
        for lr, low, high in zip(lrs, curves[update].min(0), curves[update].max(0), strict=True):
            slack = 1e-6 * high + 1e-12 * lr
            assert low - slack <= found[index_by_lr[lr]] <= high + slack, (update, found[index_by_lr[lr]], high)


def _worth_comparing(curve):
    """A sample of the updates, with both ends and those around the sharpest bends."""
    bends = abs(curve[2:] - 2 * curve[1:-1] + curve[:-2]).argsort()[-20:] + 1
    around = {int(time) + step for time in (1, len(curve) - 2, *bends) for step in (-1, 0, 1)}
    return sorted({*range(0, len(curve), _EVERY if len(curve) > 10 * _EVERY else 1), *around})


def outcome(config):
    """`equal`, or why not."""
    if not config.get("optim_wrapper"):
        return "has no optimizer"
    try:
        recipe = recipe_of(config)
    except ConfigError as error:
        return "refused: " + re.sub(r"\.\d+\.|=[\d.e-]+", ".", str(error))[:110]
    assert_equals_mmengine(config, recipe)
    return "equal within an update" if config["optim_wrapper"].get("accumulative_counts", 1) > 1 else "equal"


if __name__ == "__main__":
    counts = Counter()
    for path in published_configs():
        try:
            document = read_document(path, trust_code=True)
        except ConfigError:
            counts["mmengine can't read it"] += 1
        else:
            counts[outcome(document)] += 1
    print(*(f"{count:5} {result}" for result, count in counts.most_common()), sep="\n")
