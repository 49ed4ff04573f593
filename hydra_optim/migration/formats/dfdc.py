"""The JSON configs of the DFDC winner, and of the same author's xView2 solution."""

from hydra_optim.config import checks
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import REQUIRED, Section, whole

_OPTIONS = {
    "SGD": "sgd",
    "FusedSGD": "fused_sgd",
    "Adam": "adam",
    "FusedAdam": "fused_adam",
    "AdamW": "adamw",
    "RmsProp": "rmsprop",
}
_FIXED_MAX_NORM = 1.0  # the project's training loop always clips at this norm
_UNSET = -1  # the project's value for "no classifier_lr"


def could_be(file: Section) -> bool:
    return isinstance(file.peek("optimizer"), dict) or is_certain(file)


def is_certain(file: Section) -> bool:
    return file.has("optimizer.schedule.type") or (file.has("network") and file.has("encoder"))


def read(file: Section, launch: Launch) -> Recipe:
    optimizer = file.section("optimizer")
    schedule = optimizer.section("schedule")
    run_epochs = schedule.count("epochs", 10)
    batch_per_device = optimizer.given("batch_size", whole())
    recipe = Recipe(epochs=run_epochs, batch_size=launch.batch_size, batch_per_device=batch_per_device)
    if batches := file.given("batches_per_epoch", whole()):
        recipe.updates = run_epochs * batches
    recipe.optimizer = _optimizer(optimizer)

    classifier_lr = optimizer.get("classifier_lr", _UNSET, checks.REAL)
    if classifier_lr != _UNSET:
        recipe.grouping = Choice(
            "backbone_head",
            backbone="*encoder*",
            backbone_lr_mult=1.0,
            head_lr=classifier_lr,
            exempt_1d=False,
            exempt_hinted=False,
        )
    recipe.schedule = _schedule(schedule, recipe)

    recipe.clip = choices.global_clip(_FIXED_MAX_NORM)
    stated_clip = optimizer.number("clip", _FIXED_MAX_NORM)
    if stated_clip != _FIXED_MAX_NORM:
        recipe.notes.append(f"The project never reads optimizer.clip={stated_clip:g}. Its loop clips at 1, as here.")
    optimizer.refuse_unread()
    return recipe


def _optimizer(section: Section) -> Choice:
    option = _OPTIONS[section.choice("type", "SGD", *_OPTIONS)]
    shared = {"lr": section.number("learning_rate", 0.1), "weight_decay": section.number("weight_decay", 0)}
    section.ignore("momentum", "nesterov")
    if option.endswith("sgd"):
        return Choice(
            option, **shared, momentum=section.number("momentum", 0.9), nesterov=section.flag("nesterov", True)
        )
    return Choice(option, **shared)


def _schedule(section: Section, recipe: Recipe) -> Choice:
    readers = {
        "constant": _constant,
        "poly": _poly,
        "step": _table,
        "multistep": _multistep,
        "exponential": _exponential,
        "linear": _linear,
        "clr": _cyclic,
    }
    kind = section.choice("type", "constant", *readers)
    mode = section.choice("mode", "epoch", "epoch", "step", "poly")
    unit = "epoch" if mode == "epoch" else "step"
    params = section.section("params")
    section.refuse_unread()
    schedule = readers[kind](params, unit, recipe)
    params.refuse_unread()
    if unit == "step" and kind not in ("constant", "poly"):
        recipe.notes.append("The project's loop runs one update behind its curve. That lag isn't copied.")
    return schedule


def _constant(params: Section, unit: str, recipe: Recipe) -> Choice:
    params.ignore(*params.unread())  # as the project does
    return Choice("constant")


def _poly(params: Section, unit: str, recipe: Recipe) -> Choice:
    """Past `max_iter` ours rests at 0, where the pace check stops a run whose length the file didn't tell."""
    length, power = params.count("max_iter", 90_000, least=2), params.number("power", 0.9)
    if unit == "step":
        recipe.notes.append("The project's first update uses the second one's learning rate. That lag isn't copied.")
        run_length = recipe.updates
    else:  # the project runs one epoch ahead of its curve, which makes a lower and shorter one
        _scale_every_lr(recipe, (1 - 1 / length) ** power)
        length, run_length = length - 1, int(recipe.epochs or 0)
    if run_length and run_length > length:
        params.refuse("max_iter", "ends before the run does. The poly then starts again, which can't be expressed.")
    return Choice("poly", power=power, duration=choices.in_unit(length, unit), interval=unit)


def _scale_every_lr(recipe: Recipe, factor: float) -> None:
    recipe.optimizer.keys["lr"] *= factor
    if "head_lr" in recipe.grouping.keys:
        recipe.grouping.keys["head_lr"] *= factor


def _table(params: Section, unit: str, recipe: Recipe) -> Choice:
    rows = params.get("steps", REQUIRED, checks.several(checks.pair(checks.NON_NEGATIVE, checks.NON_NEGATIVE)))
    if rows and rows[0][0] == 0:
        _, first_lr = rows.pop(0)
        _replace_every_lr(recipe, first_lr, "The step table")
    elif recipe.grouping.option != "none":
        params.refuse("steps", "ends the effect of optimizer.classifier_lr in mid-run, which can't be expressed.")
    lr = recipe.optimizer.keys["lr"]
    if not lr:
        params.refuse("steps", "starts from a learning rate of 0, which can't be expressed.")
    return choices.stepwise(recipe, [(time, later_lr / lr) for time, later_lr in rows], unit)


def _multistep(params: Section, unit: str, recipe: Recipe) -> Choice:
    return choices.stepwise(recipe, choices.drops(params.numbers("milestones"), params.number("gamma", 0.1)), unit)


def _exponential(params: Section, unit: str, recipe: Recipe) -> Choice:
    return Choice("exponential", gamma=params.number("gamma"), every=choices.in_unit(1, unit), interval=unit)


def _linear(params: Section, unit: str, recipe: Recipe) -> Choice:
    return Choice("linear", alpha=params.get("alpha", REQUIRED, checks.REAL), beta=params.number("beta"), interval=unit)


def _cyclic(params: Section, unit: str, recipe: Recipe) -> Choice:
    """The arguments of torch's `CyclicLR`."""
    _replace_every_lr(recipe, params.number("max_lr"), "clr")
    mode = params.choice("mode", "triangular", "triangular", "triangular2", "exp_range")
    gamma = params.number("gamma", 1)
    if mode != "exp_range":
        gamma = 1.0  # torch reads it for no other mode
    if unit == "epoch" and gamma != 1:
        params.refuse("gamma", "can be expressed per update, but not with optimizer.schedule.mode=epoch.")
    fall = params.count("step_size_down", None)
    return Choice(
        "cyclic",
        min_lr=params.number("base_lr"),
        up=choices.in_unit(params.count("step_size_up", 2000), unit),
        down=None if fall is None else choices.in_unit(fall, unit),
        mode=mode,
        gamma=gamma,
        cycle_momentum=params.flag("cycle_momentum", True),
        base_momentum=params.number("base_momentum", 0.8),
        max_momentum=params.number("max_momentum", 0.9),
        interval=unit,
    )


def _replace_every_lr(recipe: Recipe, lr: float, cause: str) -> None:
    """For a schedule that gives all parameters one absolute learning rate. `cause` names it in the notes."""
    if lr != recipe.optimizer.keys["lr"]:
        recipe.notes.append(f"{cause} replaces optimizer.learning_rate with {lr:g}, there and here.")
    if recipe.grouping.option != "none":
        recipe.notes.append(f"{cause} leaves optimizer.classifier_lr without effect: left out.")
    recipe.optimizer.keys["lr"] = lr
    recipe.grouping = Choice("none")
