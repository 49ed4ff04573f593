"""PaddleVideo."""

from typing import Any

from hydra_optim.config import checks
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import REQUIRED, Section, whole

# What PaddleVideo's heads and backbones set in their own code, which no config shows.
_HEAD_WEIGHT, _HEAD_BIAS = {"role": "head", "match": "*weight"}, {"role": "head", "match": "*bias"}
_UNDECAYED = {"weight_decay": 0.0}
_FAST_HEAD = {
    "head_weight": {**_HEAD_WEIGHT, "lr_mult": 5.0, "weight_decay": 1e-4},
    "head_bias": {**_HEAD_BIAS, "lr_mult": 10.0, **_UNDECAYED},
}
_UNDECAYED_NORMS = {"norms": {"module_type": "_BatchNorm", **_UNDECAYED}}
_RULES_IN_CODE: dict[str, dict[str, dict[str, Any]]] = {
    **dict.fromkeys(("TSMHead", "ppTSMHead", "ppTSNHead"), _FAST_HEAD),
    "I3DHead": {"head": {"role": "head", "lr_mult": 10.0}},
    "ppTimeSformerHead": {"head_bias": {**_HEAD_BIAS, **_UNDECAYED}},
    "AttentionLstmHead": {"head_biases": {"match": ["*fc_out?.bias", "*fc_logit.bias"], **_UNDECAYED}},
    **dict.fromkeys(("ResNetTSM", "ResNetTSM_MRI", "ResNetTweaksTSM", "ResNetTweaksTSN"), _UNDECAYED_NORMS),
    **dict.fromkeys(("ResNetTSN_MRI", "ResNetSlowFast", "ResNetSlowFast_MRI", "PPTSM_MobileNetV3"), _UNDECAYED_NORMS),
    "PPTSM_v2": _UNDECAYED_NORMS,
    "VisionTransformer_tweaks": {"tokens": {"match": ["*cls_token", "*pos_embed", "*time_embed"], **_UNDECAYED}},
}


def could_be(file: Section) -> bool:
    return file.has("OPTIMIZER")


def is_certain(file: Section) -> bool:
    return file.has("OPTIMIZER.learning_rate")


def read(file: Section, launch: Launch) -> Recipe:
    if file.has("MULTIGRID"):
        file.refuse("MULTIGRID", "can't be expressed: multigrid changes the batch and the schedule during the run.")
    section = file.section("OPTIMIZER")
    accumulated_batch = file.section("GRADIENT_ACCUMULATION").given("global_batch_size", whole())
    recipe = Recipe(
        epochs=file.count("epochs"),
        batch_size=accumulated_batch or launch.batch_size,
        batch_per_device=file.section("DATASET").given("batch_size", whole()),
    )
    recipe.optimizer = _optimizer(section)
    _read_weight_decay(section, recipe)
    _read_schedule(section.section("learning_rate"), recipe, accumulates=accumulated_batch is not None)
    recipe.clip = _clip(section.section("grad_clip"))
    _read_model_code(file, recipe)
    section.ignore("multi_precision")  # our optimizers keep master weights by default
    section.refuse_unread()
    return recipe


def _optimizer(section: Section) -> Choice:
    if section.peek("name") == "RMSProp":
        section.refuse(
            "name",
            "can't be expressed: unlike torch's, Paddle's RMSProp has epsilon inside the root and the learning rate "
            "inside the momentum.",
        )
    name = section.choice("name", REQUIRED, "Momentum", "SGD", "Adam", "AdamW")
    if name == "SGD":
        return Choice("sgd", momentum=0.0)
    if name == "Momentum":
        return Choice("sgd", momentum=section.number("momentum", 0.9), nesterov=section.flag("use_nesterov", False))
    betas = [section.number("beta1", 0.9), section.number("beta2", 0.999)]
    return Choice(name.lower(), betas=betas, eps=section.number("epsilon", 1e-8))


def _read_weight_decay(section: Section, recipe: Recipe) -> None:
    """Paddle's L2 joins the gradient after clipping, which is what weight decay does in torch's SGD and Adam."""
    is_adamw = recipe.optimizer.option == "adamw"
    if is_adamw:
        weight_decay = section.number("weight_decay", 0.01)
    elif isinstance(section.peek("weight_decay"), dict):
        regularizer = section.section("weight_decay")
        kind = regularizer.choice("name", REQUIRED, "L1", "L2", "L1Decay", "L2Decay")
        weight_decay = regularizer.number("value")
        regularizer.refuse_unread()
        if kind.startswith("L1"):
            recipe.penalty = Choice("l1", coeff=weight_decay)
            weight_decay = 0.0
    else:
        weight_decay = section.number("weight_decay", None) or 0.0
    recipe.optimizer.keys["weight_decay"] = weight_decay

    if keywords := section.given("no_weight_decay_name", checks.keywords):
        if not is_adamw:
            section.refuse("no_weight_decay_name", "needs AdamW. Paddle's other optimizers refuse it too.")
        recipe.grouping = Choice("none", exempt_keywords=keywords)


def _clip(section: Section) -> Choice:
    if not section.unread():
        return Choice("none")
    if "global" not in section.get("name", REQUIRED, checks.text).lower():
        section.refuse("name", "must be ClipGradByGlobalNorm. PaddleVideo refuses other clips too.")
    max_norm = section.get("value", REQUIRED, checks.POSITIVE)
    section.refuse_unread()
    return choices.global_clip(max_norm)


def _read_schedule(section: Section, recipe: Recipe, accumulates: bool) -> None:
    """Each of these readers gives the schedule, and sets `optimizer.lr`, which Paddle keeps in the schedule."""
    readers = {
        "PiecewiseDecay": _piecewise,
        "CustomPiecewiseDecay": _piecewise,
        "MultiStepDecay": _multistep,
        "StepDecay": _step,
        "CosineAnnealingDecay": _cosine,
        "CustomWarmupCosineDecay": _warmup_cosine,
        "CustomWarmupPiecewiseDecay": _warmup_piecewise,
        "CustomWarmupCosineStepDecay": _ramped_cosine,
        "CustomWarmupAdjustDecay": _overshooting_multistep,
    }
    name = section.choice("name", REQUIRED, *readers)
    per_batch = name.startswith("Custom")
    if section.flag("iter_step", False) != per_batch:
        section.refuse("iter_step", f"must be {per_batch} for {name}. PaddleVideo's scheduler fails otherwise, too.")
    if accumulates and name == "CustomPiecewiseDecay":
        section.refuse("boundaries", "count batches, and GRADIENT_ACCUMULATION doesn't say how many make an update.")
    if accumulates and per_batch:
        recipe.notes.append(
            "Where batches are accumulated, PaddleVideo reads its curve at an update's last batch. Here it is read "
            "at the first, and steps_per_epoch counts updates."
        )
    recipe.schedule = readers[name](section, recipe)
    section.ignore("verbose")
    section.refuse_unread()


def _set_lr(recipe: Recipe, lr: float) -> None:
    recipe.optimizer.keys = {"lr": lr, **recipe.optimizer.keys}


def _piecewise(section: Section, recipe: Recipe) -> Choice:
    boundaries, values = section.numbers("boundaries"), section.numbers("values")
    if len(values) <= len(boundaries) or not values[0]:
        section.refuse("values", "must start above 0, and have one more item than the boundaries.")
    _set_lr(recipe, values[0])
    table = [(time, lr / values[0]) for time, lr in zip(boundaries, values[1:], strict=False)]
    return choices.stepwise(recipe, table, "step" if section.flag("iter_step", False) else "epoch")


def _multistep(section: Section, recipe: Recipe) -> Choice:
    _set_lr(recipe, section.number("learning_rate"))
    return choices.stepwise(recipe, choices.drops(section.numbers("milestones"), section.number("gamma", 0.1)), "epoch")


def _step(section: Section, recipe: Recipe) -> Choice:
    _set_lr(recipe, section.number("learning_rate"))
    return Choice("step", every=choices.epochs(section.count("step_size")), gamma=section.number("gamma", 0.1))


def _cosine(section: Section, recipe: Recipe) -> Choice:
    _set_lr(recipe, section.number("learning_rate"))
    duration = _cosine_duration(section, "T_max", section.count("T_max"), recipe)
    return Choice("cosine", min_lr=section.number("eta_min", 0), interval="epoch", duration=duration)


def _warmup_cosine(section: Section, recipe: Recipe) -> Choice:
    _set_lr(recipe, section.number("cosine_base_lr"))
    start = section.number("warmup_start_lr")
    warmup = choices.warmup_in_epochs(recipe, section.number("warmup_epochs"), warmup_lr=start, warmup_mode="inside")
    duration = _cosine_duration(section, "max_epoch", section.count("max_epoch"), recipe)
    return Choice("cosine", **warmup, duration=duration)


def _warmup_piecewise(section: Section, recipe: Recipe) -> Choice:
    first_factor, table = choices.relative_steps(section, "steps", "lrs", recipe)
    _set_lr(recipe, section.number("step_base_lr") * first_factor)
    length, start = section.number("warmup_epochs"), section.number("warmup_start_lr")
    mode = choices.mode_for_table(table, length, "inside")
    section.ignore("gamma", "max_epoch")  # neither changes the project's curve
    warmup = choices.warmup_in_epochs(recipe, length, warmup_lr=start, warmup_mode=mode)
    return choices.stepwise(recipe, table, "epoch", **warmup)


def _ramped_cosine(section: Section, recipe: Recipe) -> Choice:
    _set_lr(recipe, section.number("base_lr", 3e-5))
    warmup = choices.warmup_in_epochs(
        recipe,
        section.number("warmup_iters"),  # in epochs, despite its name
        warmup_factor=section.get("warmup_ratio", 0.1, checks.UNIT),
        warmup_mode="multiply",
        warmup_interval="step",
    )
    duration = _cosine_duration(section, "max_epoch", section.count("max_epoch", 30), recipe)
    return Choice("cosine", **warmup, min_lr=section.number("min_lr", 0), interval="epoch", duration=duration)


def _overshooting_multistep(section: Section, recipe: Recipe) -> Choice:
    """The warm-up is `lr * (epoch + 1) / length` for a fractional epoch, so it ends above `lr`."""
    lr, length = section.number("step_base_lr"), section.number("warmup_epochs")
    _set_lr(recipe, lr)
    table = choices.drops(section.numbers("boundaries"), section.number("lr_decay_rate"))
    if not length:
        return choices.stepwise(recipe, table, "epoch")
    warmup = choices.warmup_in_epochs(
        recipe,
        length,
        warmup_lr=lr / length,
        warmup_end_lr=lr * (length + 1) / length,
        warmup_mode=choices.mode_for_table(table, length, "jump"),
    )
    return choices.stepwise(recipe, table, "epoch", **warmup)


def _cosine_duration(section: Section, key: str, length: int, recipe: Recipe) -> str | None:
    if length == recipe.epochs:
        return None
    if recipe.epochs and length < recipe.epochs:
        section.refuse(key, f"is less than epochs={recipe.epochs}. The cosine then rises again, which ours can't.")
    return choices.epochs(length)


def _read_model_code(file: Section, recipe: Recipe) -> None:
    """Paddle's layers carry their own factors and regularizers. torch's can't, so they become rules."""
    backbone, head = (file.section("MODEL").section(part) for part in ("backbone", "head"))
    if any(factor != 1 for factor in backbone.given("lr_mult_list", checks.several(checks.REAL)) or ()):
        backbone.refuse("lr_mult_list", "can't be imported. Drop it, and add a rule with lr_mult for each stage.")
    if backbone.peek("name") == "PPTSM_v2" and backbone.peek("use_temporal_att"):
        backbone.refuse("use_temporal_att", "adds a layer with its own learning rate. Drop it, and add a rule.")
    in_code = {**_RULES_IN_CODE.get(str(backbone.peek("name")), {}), **_RULES_IN_CODE.get(str(head.peek("name")), {})}
    if not in_code:
        file.assumed["(ParamAttr in the model's code)"] = None

    rules = {}
    for name, rule in in_code.items():
        left_out = {"lr_mult"} if rule.get("role") and head.peek("fclr5") is False else set()
        if rule.get("weight_decay") and (recipe.optimizer.option == "adamw" or recipe.penalty.option != "none"):
            head.refuse("name", "has an L2 of its own, which can't be expressed beside AdamW or an L1.")
        if recipe.optimizer.option == "adamw":
            left_out.add("weight_decay")  # a regularizer of 0 leaves AdamW's own decay on
        if {"lr_mult", "weight_decay"}.intersection(rule) - left_out:
            rules[name] = {key: value for key, value in rule.items() if key not in left_out}
    recipe.grouping.keys["rules"] = rules
