"""GRiT and Detic. Both use detectron2's keys, and add a solver of their own with different defaults."""

import glob
import math
from typing import Any

from hydra_optim.config import checks
from hydra_optim.migration.document import Section
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe

_BIASES = "*.bias"
_NORM_LAYERS = [
    *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"),
    *("InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "GroupNorm", "LayerNorm"),
]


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


def read_grit(file: Section, launch: Launch) -> Recipe:
    solver, recipe = file.section("SOLVER"), Recipe()
    is_custom = solver.flag("USE_CUSTOM_SOLVER", True)
    has_layer_decay = solver.flag("VIT_LAYER_DECAY", True)
    layer_decay = solver.get("VIT_LAYER_DECAY_RATE", 0.7, checks.DECAY)
    _read_shared(file, solver, recipe, is_custom, default_optimizer="ADAMW")
    if is_custom and has_layer_decay:
        recipe.grouping = Choice("vit_layer_decay", layer_decay=layer_decay, exempt_1d=False, exempt_hinted=False)
        blocks = file.section("MODEL").count("VIT_LAYERS", 12)
        recipe.notes += [
            f"The ViT's blocks are counted in the model. MODEL.VIT_LAYERS expects {blocks}.",
            "GRiT gives a class token the head's learning rate. Here it gets the stem's.",
        ]
    elif has_layer_decay:
        recipe.notes.append("SOLVER.VIT_LAYER_DECAY has no effect without SOLVER.USE_CUSTOM_SOLVER: left out.")
    return recipe


def read_detic(file: Section, launch: Launch) -> Recipe:
    solver, recipe = file.section("SOLVER"), Recipe()
    is_custom = solver.flag("USE_CUSTOM_SOLVER", False)
    rules = {}
    backbone_factor, custom_factor = solver.number("BACKBONE_MULTIPLIER", 1), solver.number("CUSTOM_MULTIPLIER", 1)
    custom_names = solver.get("CUSTOM_MULTIPLIER_NAME", [], checks.PATTERNS)
    if backbone_factor != 1:
        rules["backbone"] = {"match": "*backbone*", "lr_mult": backbone_factor}
    if custom_factor != 1 and custom_names:
        rules["custom"] = {"match": [f"*{glob.escape(name)}*" for name in custom_names], "lr_mult": custom_factor}
    _read_shared(file, solver, recipe, is_custom, default_optimizer="SGD")
    if is_custom:
        recipe.grouping = Choice("none", rules=rules)
    elif rules:
        recipe.notes.append(
            "SOLVER.BACKBONE_MULTIPLIER and CUSTOM_MULTIPLIER have no effect without USE_CUSTOM_SOLVER: left out."
        )
    return recipe


def _read_shared(file: Section, solver: Section, recipe: Recipe, is_custom: bool, default_optimizer: str) -> None:
    """Everything but the custom solver's grouping."""
    recipe.batch_size = solver.count("IMS_PER_BATCH", 16)
    recipe.optimizer = _optimizer(solver, is_custom, default_optimizer)
    stock_grouping = _stock_grouping(solver, recipe.optimizer.keys["weight_decay"])
    if not is_custom:
        recipe.grouping = stock_grouping
    elif solver.has("WEIGHT_DECAY_NORM", "WEIGHT_DECAY_BIAS", "BIAS_LR_FACTOR"):
        recipe.notes.append(
            "The custom solver ignores SOLVER.WEIGHT_DECAY_NORM, WEIGHT_DECAY_BIAS and BIAS_LR_FACTOR: left out."
        )
    _read_schedule(solver, recipe)
    recipe.clip = _clip(solver.section("CLIP_GRADIENTS"), is_custom)
    if solver.count("REFERENCE_WORLD_SIZE", 0, least=0):
        recipe.notes.append("GRiT's and Detic's scripts scale nothing by SOLVER.REFERENCE_WORLD_SIZE: left out.")
    _note_frozen_stages(file.section("MODEL").section("BACKBONE"), recipe)
    solver.ignore("CHECKPOINT_PERIOD", "AMP", "RESET_ITER")
    solver.refuse_unread()


def _optimizer(solver: Section, is_custom: bool, default: str) -> Choice:
    name = solver.choice("OPTIMIZER", default, "SGD", "ADAMW")
    shared = {"lr": solver.number("BASE_LR", 0.001), "weight_decay": solver.number("WEIGHT_DECAY", 1e-4)}
    momentum, nesterov = solver.number("MOMENTUM", 0.9), solver.flag("NESTEROV", False)
    if name == "SGD":
        return Choice("sgd", **shared, momentum=momentum, nesterov=nesterov)
    if not is_custom:
        solver.refuse("OPTIMIZER", "must be SGD without SOLVER.USE_CUSTOM_SOLVER. The project refuses this too.")
    return Choice("adamw", **shared)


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


def _read_schedule(solver: Section, recipe: Recipe) -> None:
    name = solver.choice(
        "LR_SCHEDULER_NAME", "WarmupMultiStepLR", "WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR"
    )
    curve_length = solver.count("MAX_ITER", 40_000)
    stop_at = solver.count("TRAIN_ITER", -1, least=-1)
    recipe.updates = curve_length if stop_at < 0 else stop_at
    warmup = min(solver.count("WARMUP_ITERS", 1000, least=0), curve_length)
    warmup_keys: dict[str, Any] = {
        "warmup": warmup,
        "warmup_factor": solver.get("WARMUP_FACTOR", 0.001, checks.UNIT),
        "warmup_shape": solver.choice("WARMUP_METHOD", "linear", "linear", "constant"),
    }
    if not warmup:
        warmup_keys = {}
    starts_after_warmup = solver.flag("RESCALE_INTERVAL", False)
    min_lr, gamma = solver.number("BASE_LR_END", 0), solver.number("GAMMA", 0.1)
    milestones, drop_count = solver.numbers("STEPS", [30_000]), solver.count("NUM_DECAYS", 3)

    if name == "WarmupCosineLR":
        if warmup and not starts_after_warmup:
            warmup_keys["warmup_mode"] = "inside"
        duration = None if recipe.updates == curve_length else curve_length
        recipe.schedule = Choice("cosine", **warmup_keys, min_lr=min_lr, duration=duration)
        return
    if name == "WarmupStepWithFixedGammaLR":
        milestones = [curve_length * (index + 1) / (drop_count + 1) for index in range(drop_count)]
    if starts_after_warmup:
        milestones = [warmup + time * (curve_length - warmup) / curve_length for time in milestones]
    table = choices.drops([math.ceil(time) for time in milestones], gamma)
    mode = choices.mode_for_table(table, warmup, "inside")
    recipe.schedule = choices.stepwise(recipe, table, "step", **warmup_keys, warmup_mode=mode)


def _clip(section: Section, is_custom: bool) -> Choice:
    is_enabled = section.flag("ENABLED", False)
    kind = section.choice("CLIP_TYPE", "value", "value", "norm", "full_model")
    limit, norm_type = section.number("CLIP_VALUE", 1), section.get("NORM_TYPE", 2, checks.norm_order)
    section.refuse_unread()
    if not is_enabled:
        return Choice("none")
    if kind == "value":
        return Choice("value", max_value=limit)
    if kind == "norm":
        return Choice("norm", max_norm=limit, norm_type=norm_type)
    if not is_custom:
        section.refuse("CLIP_TYPE", "needs SOLVER.USE_CUSTOM_SOLVER. The project refuses this too.")
    return choices.global_clip(limit)


def _note_frozen_stages(backbone: Section, recipe: Recipe) -> None:
    is_resnet = "resnet" in backbone.get("NAME", "build_resnet_backbone", checks.text)
    stages = backbone.count("FREEZE_AT", 2, least=0)
    if stages and (is_resnet or backbone.has("FREEZE_AT")):
        recipe.notes.append(
            f"MODEL.BACKBONE.FREEZE_AT={stages} is applied by the backbone's own code, and what it freezes stays "
            "frozen. With another backbone, set grouping.freeze."
        )
