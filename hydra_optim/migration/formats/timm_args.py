"""The `args.yaml` that timm's train.py saves, or a file given to its `--config`."""

import math
import re
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some
from hydra_optim.migration.formats import choices, projects
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import Section, whole

# timm's names for algorithms that we have as options, with the keys that each name implies.
_OWN_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("sgd", {"nesterov": True}),
    "nesterov": ("sgd", {"nesterov": True}),
    "momentum": ("sgd", {}),
    "adam": ("adam", {}),
    "adamw": ("adamw", {}),
    "lamb": ("lamb", {}),
    "fusedsgd": ("fused_sgd", {"nesterov": True}),
    "fusedmomentum": ("fused_sgd", {}),
    "fusedadam": ("fused_adam", {"adam_w_mode": False}),
    "fusedadamw": ("fused_adam", {}),
    "fusedlamb": ("fused_lamb", {}),
}

# The defaults of these keys have changed between timm's versions.
_DRIFTED_DEFAULTS = (
    *("sched", "lr", "weight_decay", "min_lr", "epochs"),
    *("cooldown_epochs", "warmup_epochs", "warmup_lr", "decay_epochs", "decay_milestones"),
)

# Nobody writes all of these by hand. The args.yaml of a run has them, and every other key that its script knew.
_MARKS_OF_A_SAVED_FILE = {"opt", "opt_eps", "sched", "clip_grad", "start_epoch", "recovery_interval", "no_resume_opt"}

_WSD_SHAPES = {"1-sqrt": "sqrt", "linear": "linear", "cosine": "cosine"}


def could_be(file: Section) -> bool:
    return file.has("opt", "sched", "lr", "lr_base", "weight_decay", "warmup_epochs")


def is_certain(file: Section) -> bool:
    return isinstance(file.peek("opt"), str) and isinstance(file.peek("sched"), str)


def doubts(file: Section, project_ids: tuple[str, ...]) -> list[str]:
    if _MARKS_OF_A_SAVED_FILE.issubset(file.names()):
        return []  # a key that it lacks came later, and is off by default
    signs = projects.signs_of_a_fork(file, project_ids)
    if "opt" in file.assumed:
        signs.append("it names no optimizer in opt, which forks often change")
    if drifted := [key for key in _DRIFTED_DEFAULTS if key in file.assumed]:
        signs.append(f"timm's own default has changed between versions for {some(drifted, 10)}")
    if signs:
        return signs

    import timm  # loads torch, so this comes last

    model = file.peek("model")
    return [] if timm.is_model(str(model)) else [f"timm has no model={model}" if model else "it names no model"]


def read(file: Section, launch: Launch) -> Recipe:
    recipe = Recipe(batch_size=launch.batch_size)
    if file.has("batch_size"):
        recipe.batch_per_device = file.count("batch_size") * (file.given("grad_accum_steps", whole()) or 1)
    name = file.get("opt", "sgd", checks.text).lower()
    recipe.optimizer = _optimizer(file, name, _lr(file, name, launch))
    if file.given("model_ema", checks.flag):
        ema_decay, ema_warmup = file.number("model_ema_decay", 0.9998), file.given("model_ema_warmup", checks.flag)
        recipe.optimizer.keys.update(ema_decay=ema_decay, ema_warmup=ema_warmup)
        recipe.notes.append("The optimizer keeps model_ema's average now: validate inside optimizer.averaged().")
    recipe.schedule = _schedule(file, recipe)
    recipe.grouping = _grouping(file, recipe)
    recipe.clip = _clip(file)
    if name == "adan":
        _read_adan_fork(file, recipe)
    return recipe


def _lr(file: Section, name: str, launch: Launch) -> float:
    if lr := file.number("lr", None):
        return lr
    if launch.batch_size is None:
        raise ConfigError(
            "Without lr, timm scales lr_base by the batch, and the file doesn't state the number of GPUs. Give "
            "batch_size (--batch-size): the file's batch_size x GPUs x grad_accum_steps."
        )
    by_name = "sqrt" if re.search("ada|lamb", name) else "linear"
    scaling = file.get("lr_base_scale", by_name, _scaling_or_empty) or by_name
    ratio = launch.batch_size / file.count("lr_base_size", 256)
    return file.number("lr_base", 0.1) * (math.sqrt(ratio) if scaling == "sqrt" else ratio)


def _scaling_or_empty(value: Any) -> Any:
    """An empty `lr_base_scale` lets the optimizer's name choose the scaling."""
    return checks.choice("linear", "sqrt")(value) if value else value


def _optimizer(file: Section, name: str, lr: float) -> Choice:
    shared = {"lr": lr, "weight_decay": file.number("weight_decay", 2e-5)}
    opt_kwargs = file.given("opt_kwargs", checks.mapping) or {}
    if name in _OWN_OPTIONS and not opt_kwargs:
        option, implied = _OWN_OPTIONS[name]
        if option.endswith("sgd"):
            return Choice(option, **shared, momentum=file.number("momentum", 0.9), **implied)
        return Choice(
            option, **shared, betas=file.numbers("opt_betas", None), eps=file.number("opt_eps", None), **implied
        )
    if "muon" in name:
        file.refuse(
            "opt",
            "can't be imported: timm's Muon also orthogonalises embeddings and the head, and ours doesn't. Import the "
            "rest with the override (--set) opt=adamw, and then choose optimizer=muon.",
        )

    from timm import optim  # loads torch, so only for the optimizers that need timm's registry

    if name not in optim.list_optimizers():
        file.refuse("opt", "can't be imported: it isn't among timm.optim.list_optimizers().")
    info = optim.get_optimizer_info(name)
    args = {}
    if info.has_momentum and "momentum" not in (info.defaults or {}):
        args["momentum"] = file.number("momentum", 0.9)
    if info.has_betas and (betas := file.numbers("opt_betas", None)) is not None:
        args["betas"] = betas
    if info.has_eps and (eps := file.number("opt_eps", None)) is not None:
        args["eps"] = eps
    return Choice("timm", name=name, **shared, args={**args, **opt_kwargs})


def _grouping(file: Section, recipe: Recipe) -> Choice:
    layer_decay = file.get("layer_decay", None, checks.DECAY)
    if layer_decay is None:
        return Choice("no_decay")
    if file.number("layer_decay_no_opt_scale", None):
        file.refuse(
            "layer_decay_no_opt_scale", "can't be imported. Remove it, and name those layers in grouping.freeze."
        )
    if file.peek("sched") == "none":
        recipe.notes.append("Only timm's schedulers apply layer_decay, so it has no effect with sched=none: left out.")
        return Choice("no_decay")
    return Choice("layer_decay", layer_decay=layer_decay, min_scale=file.number("layer_decay_min_scale", None))


def _clip(file: Section) -> Choice:
    limit = file.number("clip_grad", None)
    if limit is None:
        return Choice("none")
    mode = file.choice("clip_mode", "norm", "norm", "value", "agc")
    if mode == "agc":
        file.refuse(
            "clip_mode",
            "can't be expressed: train.py spares the head, and clip=adaptive doesn't. To clip the head too, import "
            f"with the override (--set) clip_grad=None, and then choose clip=adaptive clip.clip_factor={limit:g}.",
        )
    return Choice("global_norm", max_norm=limit) if mode == "norm" else Choice("value", max_value=limit)


def _read_adan_fork(file: Section, recipe: Recipe) -> None:
    """The keys that the Adan authors' copy of train.py adds."""
    if file.given("bias_decay", checks.flag):
        recipe.grouping.keys.update(exempt_1d=False, exempt_hinted=False)
    if file.given("no_prox", checks.flag):
        recipe.optimizer.keys["args"]["no_prox"] = True
    if max_norm := file.given("max_grad_norm", checks.NON_NEGATIVE):
        if recipe.clip.option != "none":
            file.refuse("max_grad_norm", "and clip_grad are two clips, and a config has one. Remove either.")
        recipe.clip = choices.global_clip(max_norm)


@dataclass
class _Timing:
    """The keys that all of timm's schedules read."""

    epochs: int
    warmup: float
    prefix: float  # the epochs before the curve begins, which lengthen the run
    per_epoch: bool  # the learning rate changes once an epoch, and not at every update
    keys: dict[str, Any]  # our schedule's keys for the warm-up and the interval

    @property
    def warmup_mode(self) -> str:
        return "jump" if self.warmup > self.prefix else "before"


def _schedule(file: Section, recipe: Recipe) -> Choice:
    """The schedule. This also sets the recipe's length."""
    readers = {
        "cosine": _cosine,
        "poly": _poly,
        "step": _step,
        "multistep": _multistep,
        "wsd": _wsd,
        "plateau": _plateau,
        "constant": _constant,
        "none": _none,
    }
    name = file.choice("sched", "cosine", *readers)
    if file.numbers("lr_noise", None):
        file.refuse("lr_noise", "can't be expressed: our schedules have no noise.")
    warmup = file.number("warmup_epochs", 5)
    per_epoch = not file.flag("sched_on_updates", False)
    keys = choices.warmup_in_epochs(recipe, warmup, warmup_lr=warmup and file.number("warmup_lr", 1e-5))
    keys["interval"] = "epoch" if per_epoch else "step"
    prefix = warmup if warmup and file.flag("warmup_prefix", False) else 0
    timing = _Timing(file.count("epochs", 300), warmup, prefix, per_epoch, keys)
    recipe.epochs = timing.epochs + timing.prefix
    schedule = readers[name](file, timing, recipe)
    if recipe.epochs != timing.epochs:
        recipe.notes.append(f"timm runs this for {recipe.epochs:g} epochs, not for epochs={timing.epochs}. Do so too.")
    return schedule


def _cosine(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    if file.count("lr_cycle_limit", 1) > 1:
        return _cosine_restarts(file, timing, recipe)
    return Choice("cosine", **_decay_keys(file, timing, recipe), warmup_mode=timing.warmup_mode)


def _poly(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    if file.count("lr_cycle_limit", 1) > 1:
        file.refuse("lr_cycle_limit", "can't be expressed: our poly has no restarts.")
    keys = _decay_keys(file, timing, recipe)
    return Choice("poly", power=file.number("decay_rate", 0.1), **keys, warmup_mode=timing.warmup_mode)


def _decay_keys(file: Section, timing: _Timing, recipe: Recipe) -> dict[str, Any]:
    """The keys of a curve that falls to `min_lr`, and stays there through the cool-down."""
    _refuse_k_decay(file)
    curve_end = timing.epochs + timing.prefix
    cooldown = file.count("cooldown_epochs", 0, least=0)
    recipe.epochs = curve_end + cooldown
    duration = choices.epochs(curve_end) if cooldown else None
    return {**timing.keys, "min_lr": file.number("min_lr", 0), "duration": duration}


def _refuse_k_decay(file: Section) -> None:
    if file.number("lr_k_decay", 1) != 1:
        file.refuse("lr_k_decay", "can't be expressed: our curves have no k-decay.")


def _cosine_restarts(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    _refuse_k_decay(file)
    growth, gamma, min_lr = file.number("lr_cycle_mul", 1), file.number("lr_cycle_decay", 0.5), file.number("min_lr", 0)
    if min_lr and gamma != 1:
        file.refuse("lr_cycle_decay", "can't be expressed with a min_lr: timm shrinks a cycle's peak, we its height.")
    if growth != int(growth):
        file.refuse("lr_cycle_mul", "can be expressed only if it is a whole number.")
    if file.count("cooldown_epochs", 0, least=0):
        file.refuse("cooldown_epochs", "can't be expressed after restarts.")
    cycles = file.count("lr_cycle_limit")
    recipe.epochs = timing.prefix + sum(timing.epochs * growth**cycle for cycle in range(cycles))
    return Choice(
        "cosine_restarts",
        period=choices.epochs(timing.epochs),
        period_mult=growth,
        gamma=gamma,
        **timing.keys,
        warmup_mode=timing.warmup_mode,
        min_lr=min_lr,
    )


def _step(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    every = file.number("decay_epochs", None) or 90
    if every != int(every):
        recipe.notes.append(f"decay_epochs={every:g} is rounded to the nearest whole update.")
    gamma = file.number("decay_rate", 0.1)
    return Choice("step", every=choices.epochs(every), gamma=gamma, **timing.keys, warmup_mode=timing.warmup_mode)


def _multistep(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    """timm drops one epoch, or one update, before each milestone."""
    milestones = [time + timing.prefix for time in file.numbers("decay_milestones", [90, 180, 270])]
    if timing.per_epoch:
        milestones = [time - 1 for time in milestones]
    else:
        recipe.notes.append("timm drops the learning rate one update before each of decay_milestones, and we at it.")
    table = choices.drops(milestones, file.number("decay_rate", 0.1))
    mode = choices.mode_for_table(table, timing.warmup, "jump")
    return choices.stepwise(recipe, table, "epoch", **timing.keys, warmup_mode=mode)


def _wsd(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    shape = file.choice("lr_decay_fn", None, *_WSD_SHAPES) or "1-sqrt"
    decay = file.number("decay_epochs", None) or 0.2
    if decay < 1:  # a share of what follows the warm-up
        decay *= timing.epochs + timing.prefix - timing.warmup
    if timing.per_epoch:
        decay = round(decay)
    return Choice("wsd", decay=choices.epochs(decay), shape=_WSD_SHAPES[shape], **_decay_keys(file, timing, recipe))


def _plateau(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    metric = file.get("eval_metric", "top1", checks.text)
    recipe.notes.append(f"After each epoch, report {metric} with scheduler.step(metric=...).")
    return Choice(
        "plateau",
        mode="min" if "loss" in metric else "max",
        factor=file.number("decay_rate", 0.1),
        patience=file.count("patience_epochs", 10, least=0),
        min_lr=file.number("min_lr", 0),
        **timing.keys,
    )


def _constant(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    return Choice("constant", **timing.keys)


def _none(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    return Choice("constant")
