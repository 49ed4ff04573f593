"""PaddleVideo."""

from hydra_optim.config import checks
from hydra_optim.migration.document import REQUIRED, Section
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe

_FAST_HEAD = "runs its weight at 5 times the learning rate, and its bias at 10 times without weight decay"
_UNDECAYED_NORMS = "takes weight decay off its BatchNorm layers"
# What PaddleVideo's backbones and heads set in their own code, which no config shows.
_MODEL_CODE = {
    "TSMHead": _FAST_HEAD,
    "ppTSMHead": _FAST_HEAD,
    "ppTSNHead": f"{_FAST_HEAD} (with fclr5)",
    "I3DHead": "runs at 10 times the learning rate",
    "ppTimeSformerHead": "takes weight decay off its bias",
    "ResNetTSM": _UNDECAYED_NORMS,
    "ResNetTweaksTSM": _UNDECAYED_NORMS,
    "VisionTransformer_tweaks": "takes weight decay off its class token and its position and time embeddings",
}


def could_be(file: Section) -> bool:
    return file.has("OPTIMIZER")


def is_certain(file: Section) -> bool:
    return file.has("OPTIMIZER.learning_rate")


def read(file: Section, launch: Launch) -> Recipe:
    section = file.section("OPTIMIZER")
    accumulated_batch = file.section("GRADIENT_ACCUMULATION").count("global_batch_size", None)
    recipe = Recipe(
        epochs=file.count("epochs"),
        batch_size=accumulated_batch or launch.batch_size,
        batch_per_device=file.section("DATASET").count("batch_size", None),
    )
    recipe.optimizer = _optimizer(section)
    _read_weight_decay(section, recipe)
    _read_schedule(section.section("learning_rate"), recipe, accumulates=accumulated_batch is not None)
    recipe.clip = _clip(section.section("grad_clip"))
    _note_model_code(file, recipe)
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

    if keywords := section.get("no_weight_decay_name", None, checks.keywords):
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
    first_factor, table = choices.relative_steps(section, "steps", "lrs")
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


def _note_model_code(file: Section, recipe: Recipe) -> None:
    names = [str(file.peek(f"MODEL.{part}.name")) for part in ("backbone", "head")]
    found = [f"{name} {_MODEL_CODE[name]}" for name in names if name in _MODEL_CODE]
    if found:
        advice = "grouping=recipe_paddlevideo has TSM's" if "TSMHead" in names else "add grouping.rules for them"
        recipe.notes.append(f"In the model's code, {'; '.join(found)}. These settings aren't imported: {advice}.")
    else:
        recipe.notes.append(
            "A Paddle model's code can give a parameter its own learning rate or weight decay. If yours does "
            "(look for ParamAttr), add grouping.rules."
        )
