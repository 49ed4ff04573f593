"""detectron2; and GRiT and Detic, which each add a solver of their own, with different defaults."""

import glob
import math
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import Section

_BIASES = "*.bias"
_NORM_LAYERS = [
    *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"),
    *("InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "GroupNorm", "LayerNorm"),
]
_STOCK_GROUPING_KEYS = ("WEIGHT_DECAY_NORM", "WEIGHT_DECAY_BIAS", "BIAS_LR_FACTOR")
_KEYS_OF_SOME_SCHEDULES = (
    *("WARMUP_FACTOR", "WARMUP_METHOD", "RESCALE_INTERVAL"),
    *("BASE_LR_END", "GAMMA", "STEPS", "NUM_DECAYS"),
)
_NEEDS_CUSTOM_SOLVER = (
    "isn't something that detectron2's solver has, and the file doesn't switch on GRiT's or Detic's "
    "(SOLVER.USE_CUSTOM_SOLVER). A fork such as Mask2Former builds its optimizer in its own code, with its own "
    "exemptions: write the config yourself, and check it with hydra_optim.compare."
)


def could_be(file: Section) -> bool:
    return file.has("SOLVER", "MODEL.META_ARCHITECTURE")


def is_certainly_grit(file: Section) -> bool:
    has_own_keys = file.has("SOLVER.VIT_LAYER_DECAY", "SOLVER.VIT_LAYER_DECAY_RATE", "MODEL.VIT_LAYERS")
    return has_own_keys or file.peek("MODEL.META_ARCHITECTURE") == "GRiT"


def is_certainly_detic(file: Section) -> bool:
    has_own_keys = file.has(
        "SOLVER.CUSTOM_MULTIPLIER",
        "SOLVER.CUSTOM_MULTIPLIER_NAME",
        "WITH_IMAGE_LABELS",
        "MODEL.ROI_BOX_HEAD.USE_ZEROSHOT_CLS",
    )
    return has_own_keys or file.peek("MODEL.META_ARCHITECTURE") == "CustomRCNN"


def is_certainly_plain(file: Section) -> bool:
    has_custom_solver = file.has("SOLVER.USE_CUSTOM_SOLVER") or is_certainly_grit(file) or is_certainly_detic(file)
    return file.has("MODEL.META_ARCHITECTURE") and not has_custom_solver


def read_plain(file: Section, launch: Launch) -> Recipe:
    solver = file.section("SOLVER")
    return _read_shared(file, solver, "SGD", is_custom=False, scale=_scale(solver, launch))


def _scale(solver: Section, launch: Launch) -> float:
    """`DefaultTrainer` scales the batch, the learning rate and the lengths from a reference number of GPUs."""
    if not solver.count("REFERENCE_WORLD_SIZE", 0, least=0):
        return 1
    if launch.batch_size is None:
        raise ConfigError(
            "With SOLVER.REFERENCE_WORLD_SIZE, detectron2 scales its solver to the number of GPUs, which the file "
            "doesn't state. Give batch_size (--batch-size): IMS_PER_BATCH x GPUs / REFERENCE_WORLD_SIZE."
        )
    return float(launch.batch_size / solver.count("IMS_PER_BATCH", 16))


def read_grit(file: Section, launch: Launch) -> Recipe:
    solver = file.section("SOLVER")
    solver.ignore("VIT_LAYER_DECAY", "VIT_LAYER_DECAY_RATE")
    recipe, is_custom = _read_either_solver(file, solver, custom_by_default=True, default_optimizer="ADAMW")
    if is_custom and solver.flag("VIT_LAYER_DECAY", True):
        layer_decay = solver.get("VIT_LAYER_DECAY_RATE", 0.7, checks.DECAY)
        rules = {"class_token": {"match": "*cls_token", "lr": recipe.optimizer.keys["lr"], "optional": True}}
        recipe.grouping = Choice(
            "vit_layer_decay", layer_decay=layer_decay, exempt_1d=False, exempt_hinted=False, rules=rules
        )
    elif not is_custom and solver.peek("VIT_LAYER_DECAY"):
        recipe.notes.append("SOLVER.VIT_LAYER_DECAY has no effect without SOLVER.USE_CUSTOM_SOLVER: left out.")
    return recipe


def read_detic(file: Section, launch: Launch) -> Recipe:
    solver = file.section("SOLVER")
    solver.ignore("BACKBONE_MULTIPLIER", "CUSTOM_MULTIPLIER", "CUSTOM_MULTIPLIER_NAME")
    recipe, is_custom = _read_either_solver(file, solver, custom_by_default=False, default_optimizer="SGD")
    if is_custom:
        recipe.grouping = Choice("none", rules=_multipliers(solver))
    elif solver.has("BACKBONE_MULTIPLIER", "CUSTOM_MULTIPLIER"):
        recipe.notes.append(
            "SOLVER.BACKBONE_MULTIPLIER and CUSTOM_MULTIPLIER have no effect without USE_CUSTOM_SOLVER: left out."
        )
    return recipe


def _multipliers(solver: Section) -> dict[str, Any]:
    rules = {}
    backbone_factor, custom_factor = solver.number("BACKBONE_MULTIPLIER", 1), solver.number("CUSTOM_MULTIPLIER", 1)
    if backbone_factor != 1:
        rules["backbone"] = {"match": "*backbone*", "lr_mult": backbone_factor}
    if custom_factor != 1 and (names := solver.get("CUSTOM_MULTIPLIER_NAME", [], checks.PATTERNS)):
        rules["custom"] = {"match": [f"*{glob.escape(name)}*" for name in names], "lr_mult": custom_factor}
    return rules


def _read_either_solver(
    file: Section, solver: Section, custom_by_default: bool, default_optimizer: str
) -> tuple[Recipe, bool]:
    """What GRiT and Detic share, and whether their custom solver is on."""
    is_custom = solver.flag("USE_CUSTOM_SOLVER", custom_by_default)
    name = solver.choice("OPTIMIZER", default_optimizer, "SGD", "ADAMW")
    if name != "SGD" and not is_custom:
        solver.refuse("OPTIMIZER", _NEEDS_CUSTOM_SOLVER)
    solver.ignore("REFERENCE_WORLD_SIZE", "RESET_ITER")  # their scripts scale nothing
    stop_at = solver.count("TRAIN_ITER", -1, least=-1)
    return _read_shared(file, solver, name, is_custom, stop_at=stop_at), is_custom


def _read_shared(
    file: Section, solver: Section, optimizer: str, is_custom: bool, scale: float = 1, stop_at: int = -1
) -> Recipe:
    """Everything but the custom solver's grouping. `stop_at` ends the run without shortening the curve."""
    recipe = Recipe(batch_size=round(solver.count("IMS_PER_BATCH", 16) * scale))
    lr, weight_decay = solver.number("BASE_LR", 0.001) * scale, solver.number("WEIGHT_DECAY", 1e-4)
    recipe.optimizer = Choice(optimizer.lower(), lr=lr, weight_decay=weight_decay)
    if optimizer == "SGD":
        recipe.optimizer.keys.update(momentum=solver.number("MOMENTUM", 0.9), nesterov=solver.flag("NESTEROV", False))
    if not is_custom:
        recipe.grouping = _stock_grouping(solver, weight_decay)
    elif solver.has(*_STOCK_GROUPING_KEYS):
        recipe.notes.append(
            "The custom solver ignores SOLVER.WEIGHT_DECAY_NORM, WEIGHT_DECAY_BIAS and BIAS_LR_FACTOR: left out."
        )
    _read_schedule(solver, recipe, scale, stop_at)
    recipe.clip = _clip(solver.section("CLIP_GRADIENTS"), is_custom)
    _note_frozen_stages(file, recipe)
    solver.ignore("MOMENTUM", "NESTEROV", *_STOCK_GROUPING_KEYS, *_KEYS_OF_SOME_SCHEDULES, "CHECKPOINT_PERIOD", "AMP")
    solver.refuse_unread()
    return recipe


def _stock_grouping(solver: Section, weight_decay: float) -> Choice:
    """detectron2's grouping. Norm layers and biases may each have a weight decay; a norm's bias takes the biases'."""
    norm_decay = solver.get("WEIGHT_DECAY_NORM", 0.0, checks.optional(checks.NON_NEGATIVE))
    bias_decay, bias_factor = solver.number("WEIGHT_DECAY_BIAS", None), solver.number("BIAS_LR_FACTOR", 1)
    bias_rule, rules = {}, {}
    if bias_factor != 1:
        bias_rule["lr_mult"] = bias_factor
    if bias_decay is not None:
        bias_rule["weight_decay"] = bias_decay
    if bias_rule:
        rules["biases"] = {"match": _BIASES, **bias_rule}
    if norm_decay not in (None, 0, weight_decay):
        rules["norms"] = {"module_type": _NORM_LAYERS, "weight_decay": norm_decay, "optional": True}
        if bias_decay is not None:
            rules["norms"]["exclude"] = _BIASES
    exempt_norm = True if norm_decay == 0 else None  # None keeps the option's default
    return Choice("none", exempt_norm=exempt_norm, rules=rules)


def _read_schedule(solver: Section, recipe: Recipe, scale: float, stop_at: int) -> None:
    name = solver.choice(
        "LR_SCHEDULER_NAME", "WarmupMultiStepLR", "WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR"
    )
    curve_length = round(solver.count("MAX_ITER", 40_000) / scale)
    recipe.updates = curve_length if stop_at < 0 else stop_at
    warmup = min(round(solver.count("WARMUP_ITERS", 1000, least=0) / scale), curve_length)
    warmup_keys: dict[str, Any] = {}
    if warmup:
        warmup_keys = {
            "warmup": warmup,
            "warmup_factor": solver.get("WARMUP_FACTOR", 0.001, checks.UNIT),
            "warmup_shape": solver.choice("WARMUP_METHOD", "linear", "linear", "constant"),
        }
    starts_after_warmup = warmup and solver.flag("RESCALE_INTERVAL", False)

    if name == "WarmupCosineLR":
        if warmup and not starts_after_warmup:
            warmup_keys["warmup_mode"] = "inside"
        duration = None if recipe.updates == curve_length else curve_length
        recipe.schedule = Choice("cosine", **warmup_keys, min_lr=solver.number("BASE_LR_END", 0), duration=duration)
        return
    if name == "WarmupMultiStepLR":
        milestones = [round(time / scale) for time in solver.numbers("STEPS", [30_000])]
    else:
        drop_count = solver.count("NUM_DECAYS", 3)
        milestones = [curve_length * (index + 1) / (drop_count + 1) for index in range(drop_count)]
    if starts_after_warmup:
        milestones = [warmup + time * (curve_length - warmup) / curve_length for time in milestones]
    table = choices.drops([math.ceil(time) for time in milestones], solver.number("GAMMA", 0.1))
    mode = choices.mode_for_table(table, warmup, "inside")
    recipe.schedule = choices.stepwise(recipe, table, "step", **warmup_keys, warmup_mode=mode)


def _clip(section: Section, is_custom: bool) -> Choice:
    section.ignore("ENABLED", "CLIP_TYPE", "CLIP_VALUE", "NORM_TYPE")
    section.refuse_unread()
    if not section.flag("ENABLED", False):
        return Choice("none")
    kind, limit = section.choice("CLIP_TYPE", "value", "value", "norm", "full_model"), section.number("CLIP_VALUE", 1)
    if kind == "value":
        return Choice("value", max_value=limit)
    if kind == "norm":
        return Choice("norm", max_norm=limit, norm_type=section.get("NORM_TYPE", 2, checks.norm_order))
    if not is_custom:
        section.refuse("CLIP_TYPE", _NEEDS_CUSTOM_SOLVER)
    return choices.global_clip(limit)


def _note_frozen_stages(file: Section, recipe: Recipe) -> None:
    is_resnet = "resnet" in str(file.peek("MODEL.BACKBONE.NAME") or "build_resnet_backbone")
    stages = file.peek("MODEL.BACKBONE.FREEZE_AT")
    if stages is None and is_resnet:
        stages = 2
    if stages:
        recipe.notes.append(
            f"MODEL.BACKBONE.FREEZE_AT={stages} is applied by the backbone's own code, and what it freezes stays "
            "frozen. With another backbone, set grouping.freeze."
        )
