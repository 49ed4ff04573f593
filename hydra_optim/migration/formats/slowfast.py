"""SlowFast (PySlowFast), and its fork UniFormerV2."""

import re

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import Section

# Only UniFormerV2's files have these.
_UNIFORMER_KEYS = ("UNIFORMERV2", "SOLVER.BACKBONE_LR_RATIO", "SOLVER.CLIP_GRADIENT", "SOLVER.SPECIAL_LIST")

_KEYS_OF_SOME_CHOICES = (
    *("BETAS", "MOMENTUM", "DAMPENING", "NESTEROV", "CLIP_GRAD_VAL", "CLIP_GRAD_L2NORM"),
    *("WARMUP_START_LR", "COSINE_END_LR", "COSINE_AFTER_WARMUP", "STEPS", "LRS"),
)


def could_be(file: Section) -> bool:
    return file.has("SOLVER", "NUM_SHARDS")


def is_certain(file: Section) -> bool:
    return file.has("SOLVER.MAX_EPOCH", "SOLVER.LR_POLICY", "SOLVER.OPTIMIZING_METHOD", "NUM_SHARDS")


def read(file: Section, launch: Launch) -> Recipe:
    multigrid = file.section("MULTIGRID")
    for key in ("LONG_CYCLE", "SHORT_CYCLE"):
        if multigrid.given(key, checks.flag):
            multigrid.refuse(key, "can't be expressed: multigrid changes the batch and the schedule during the run.")

    solver = file.section("SOLVER")
    is_uniformer = file.has(*_UNIFORMER_KEYS)
    machines = launch.machines or file.count("NUM_SHARDS", 1)
    batch_per_machine = file.section("TRAIN").count("BATCH_SIZE", 64)
    recipe = Recipe(epochs=solver.count("MAX_EPOCH", 300), batch_size=batch_per_machine * machines)
    scales_by_machines = solver.flag("BASE_LR_SCALE_NUM_SHARDS", False)
    scale = machines if scales_by_machines else 1
    if scales_by_machines and launch.machines is None:
        recipe.notes.append(
            f"Learning rates are scaled by the number of machines, taken as NUM_SHARDS={machines}. If the run's "
            "command line set another, give machines (--machines)."
        )

    recipe.optimizer = _optimizer(solver, scale)
    recipe.grouping = _grouping(file, solver)
    if solver.flag("LARS_ON", False):
        _wrap_in_lars(solver, recipe)
    recipe.schedule = _schedule(solver, scale, recipe)
    if is_uniformer:
        _read_uniformer(solver, recipe, launch)
    else:
        recipe.clip = _clip(solver)
    _note_model_code(file.section("MODEL"), recipe)
    solver.ignore(*_KEYS_OF_SOME_CHOICES)
    solver.ignore("WARMUP_FACTOR", "STEP_SIZE", "GAMMA")  # the project reads these only for multigrid, or never
    solver.refuse_unread()
    return recipe


def _optimizer(solver: Section, scale: int) -> Choice:
    name = solver.choice("OPTIMIZING_METHOD", "sgd", "sgd", "adam", "adamw", "mt_adamw")
    shared = {"lr": solver.number("BASE_LR", 0.1) * scale, "weight_decay": solver.number("WEIGHT_DECAY", 1e-4)}
    if name != "sgd":
        return Choice(name.removeprefix("mt_"), **shared, betas=solver.get("BETAS", (0.9, 0.999), checks.BETAS))
    momentum, dampening = solver.number("MOMENTUM", 0.9), solver.number("DAMPENING", 0)
    return Choice("sgd", **shared, momentum=momentum, dampening=dampening, nesterov=solver.flag("NESTEROV", True))


def _grouping(file: Section, solver: Section) -> Choice:
    exempt_1d = solver.flag("ZERO_WD_1D_PARAM", False)
    layer_decay = solver.get("LAYER_DECAY", 1.0, checks.DECAY)
    if layer_decay != 1:  # the project allows no BatchNorm then
        return Choice("vit_layer_decay", layer_decay=layer_decay, exempt_1d=exempt_1d)

    # The project matches a model's hints as substrings, which matters for MViT's `rel_pos_h` and the like.
    mvit = file.section("MVIT")
    is_mvit = bool(mvit.names())
    has_relative_positions = is_mvit and (mvit.flag("REL_POS_SPATIAL", False) or mvit.flag("REL_POS_TEMPORAL", False))
    exempts_positions = has_relative_positions and mvit.flag("ZERO_DECAY_POS_CLS", True)
    keywords = "rel_pos_" if exempts_positions else None
    bn_weight_decay = file.section("BN").number("WEIGHT_DECAY", 0)
    return Choice("no_decay", exempt_1d=exempt_1d, exempt_keywords=keywords, bn_weight_decay=bn_weight_decay)


def _wrap_in_lars(solver: Section, recipe: Recipe) -> None:
    """The project's LARS adapts every matrix, and gives vectors neither a trust ratio nor weight decay."""
    if recipe.optimizer.option != "sgd":
        solver.refuse("LARS_ON", "can be expressed only around SGD.")
    if recipe.grouping.keys.get("bn_weight_decay"):
        solver.refuse("LARS_ON", "can't be expressed with a BN.WEIGHT_DECAY: our LARS adapts whatever it decays.")
    recipe.optimizer.option = "lars"
    recipe.grouping.keys["exempt_1d"] = True
    recipe.grouping.keys["rules"] = {"matrices": {"ndim": [2, 3, 4, 5], "options": {"always_adapt": True}}}


def _schedule(solver: Section, scale: int, recipe: Recipe) -> Choice:
    policy = solver.choice("LR_POLICY", "cosine", "cosine", "steps_with_relative_lrs")
    length = solver.number("WARMUP_EPOCHS", 0)
    may_warm_up = length or not solver.has("WARMUP_EPOCHS")  # so that a fork's user is asked for all of its keys
    start = solver.number("WARMUP_START_LR", 0.01) * scale if may_warm_up else None
    if policy == "cosine":
        mode: str | None = "before" if may_warm_up and solver.flag("COSINE_AFTER_WARMUP", False) else "inside"
        warmup = choices.warmup_in_epochs(recipe, length, warmup_lr=start, warmup_mode=mode)
        return Choice("cosine", **warmup, min_lr=solver.number("COSINE_END_LR", 0) * scale)

    first_factor, table = choices.relative_steps(solver, "STEPS", "LRS", recipe)
    recipe.optimizer.keys["lr"] *= first_factor
    mode = choices.mode_for_table(table, length, "inside")
    warmup = choices.warmup_in_epochs(recipe, length, warmup_lr=start, warmup_mode=mode)
    return choices.stepwise(recipe, table, "epoch", **warmup)


def _clip(solver: Section) -> Choice:
    max_value, max_norm = solver.number("CLIP_GRAD_VAL", None), solver.number("CLIP_GRAD_L2NORM", None)
    return Choice("value", max_value=max_value) if max_value else choices.global_clip(max_norm)


def _read_uniformer(solver: Section, recipe: Recipe, launch: Launch) -> None:
    _refuse_launch_script(launch)
    recipe.clip = choices.global_clip(solver.number("CLIP_GRADIENT", 20))
    solver.ignore("SPECIAL_RATIO")
    if solver.get("SPECIAL_LIST", [], checks.PATTERNS) and solver.number("SPECIAL_RATIO", 1) != 1:
        solver.refuse("SPECIAL_RATIO", "can't be imported. Remove it, and add a rule with lr_mult to the recipe.")
    recipe.notes.append(
        "This is read as UniFormerV2's fork, which clips the global norm at SOLVER.CLIP_GRADIENT. Its run.sh "
        "overrides values of SOLVER: give those as overrides (--set)."
    )
    if ratio := solver.given("BACKBONE_LR_RATIO", checks.NON_NEGATIVE):
        recipe.notes.append(
            "The fork's training script never applies SOLVER.BACKBONE_LR_RATIO: left out. To apply it, set "
            f"grouping=backbone_head grouping.backbone_lr_mult={ratio:g}."
        )


def _refuse_launch_script(launch: Launch) -> None:
    """UniFormerV2 keeps a run's real learning rate in a script beside its config."""
    if launch.folder is None or not (script := launch.folder / "run.sh").is_file():
        return
    keys = dict.fromkeys(re.findall(r"\bSOLVER\.\w+", script.read_text(encoding="utf-8", errors="replace")))
    if missing := [key for key in keys if key not in launch.overridden]:
        raise ConfigError(f"{script} overrides {some(missing, 10)}. Give its values as overrides (--set KEY=VALUE).")


def _note_model_code(model: Section, recipe: Recipe) -> None:
    if model.given("DETACH_FINAL_FC", checks.flag):
        recipe.notes.append("MODEL.DETACH_FINAL_FC is the model's job. With another model, set grouping.freeze.")
    if model.given("FROZEN_BN", checks.flag):
        recipe.notes.append("MODEL.FROZEN_BN is the loop's job: keep the BatchNorm layers in eval mode there.")
