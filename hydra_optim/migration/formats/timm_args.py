"""The `args.yaml` that timm's train.py saves, or a file given to its `--config`."""

import math
import re
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some
from hydra_optim.migration.document import Section
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe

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
_DRIFTED_DEFAULTS = ("sched", "lr", "weight_decay", "min_lr", "cooldown_epochs", "warmup_epochs", "warmup_lr", "epochs")

# These sound like the optimizer's keys, and change no update.
_UNRELATED = ("bn_momentum", "no_resume_opt", "model_ema_decay", "model_ema_warmup", "opt_foreach")

_WSD_SHAPES = {"1-sqrt": "sqrt", "linear": "linear", "cosine": "cosine"}

# A saved file has every key, and each schedule reads only some.
_KEYS_OF_SOME_SCHEDULES = (
    *("min_lr", "cooldown_epochs", "decay_epochs", "decay_milestones", "decay_rate", "patience_epochs"),
    *("lr_cycle_mul", "lr_cycle_decay", "lr_cycle_limit", "lr_k_decay", "lr_decay_fn", "lr_stable_timescale"),
    *("lr_noise_pct", "lr_noise_std"),
)


def could_be(file: Section) -> bool:
    return file.has("opt", "sched", "lr", "lr_base", "weight_decay", "warmup_epochs")


def is_certain(file: Section) -> bool:
    return isinstance(file.peek("opt"), str) and isinstance(file.peek("sched"), str)


def read(file: Section, launch: Launch) -> Recipe:
    batch_per_device = file.count("batch_size", 128) * file.count("grad_accum_steps", 1)
    recipe = Recipe(batch_size=launch.batch_size, batch_per_device=batch_per_device)
    name = file.get("opt", "sgd", checks.text).lower()
    recipe.optimizer = _optimizer(file, name, _lr(file, name, launch))
    recipe.schedule = _schedule(file, recipe)
    recipe.grouping = _grouping(file, recipe)
    recipe.clip = _clip(file, recipe)
    if name == "adan":
        _read_adan_fork(file, recipe)
    _add_notes(file, name, recipe)
    file.ignore(*_UNRELATED)
    return recipe


def _lr(file: Section, name: str, launch: Launch) -> float:
    lr, base_lr, base_batch = file.number("lr", None), file.number("lr_base", 0.1), file.count("lr_base_size", 256)
    scaling = file.get("lr_base_scale", "", _scaling_or_empty)
    if lr:
        return lr
    if launch.batch_size is None:
        raise ConfigError(
            "Without lr, timm scales lr_base by the batch, and the file doesn't state the number of GPUs. Give "
            "batch_size (--batch-size): the file's batch_size x GPUs x grad_accum_steps."
        )
    if not scaling:
        scaling = "sqrt" if re.search("ada|lamb", name) else "linear"
    ratio = launch.batch_size / base_batch
    return base_lr * (math.sqrt(ratio) if scaling == "sqrt" else ratio)


def _scaling_or_empty(value: Any) -> Any:
    """An empty `lr_base_scale` lets the optimizer's name choose the scaling."""
    return checks.choice("linear", "sqrt")(value) if value else value


def _optimizer(file: Section, name: str, lr: float) -> Choice:
    shared = {"lr": lr, "weight_decay": file.number("weight_decay", 2e-5)}
    momentum, betas, eps = file.number("momentum", 0.9), file.numbers("opt_betas", None), file.number("opt_eps", None)
    opt_kwargs = file.get("opt_kwargs", {}, checks.mapping)
    if name in _OWN_OPTIONS and not opt_kwargs:
        option, implied = _OWN_OPTIONS[name]
        if option.endswith("sgd"):
            return Choice(option, **shared, momentum=momentum, **implied)
        return Choice(option, **shared, betas=betas, eps=eps, **implied)

    from timm import optim  # loads torch, so only for the optimizers that need timm's registry

    if name not in optim.list_optimizers():
        file.refuse("opt", "can't be imported: it isn't among timm.optim.list_optimizers().")
    info = optim.get_optimizer_info(name)
    args = {}
    if info.has_momentum and "momentum" not in (info.defaults or {}):
        args["momentum"] = momentum
    if info.has_betas and betas is not None:
        args["betas"] = betas
    if info.has_eps and eps is not None:
        args["eps"] = eps
    return Choice("timm", name=name, **shared, args={**args, **opt_kwargs})


def _grouping(file: Section, recipe: Recipe) -> Choice:
    layer_decay, min_scale = file.get("layer_decay", None, checks.DECAY), file.number("layer_decay_min_scale", None)
    no_opt_scale = file.number("layer_decay_no_opt_scale", None)
    if layer_decay is None:
        return Choice("no_decay")
    if no_opt_scale:
        file.refuse(
            "layer_decay_no_opt_scale", "can't be imported. Remove it, and name those layers in grouping.freeze."
        )
    if file.peek("sched") == "none":
        recipe.notes.append("Only timm's schedulers apply layer_decay, so it has no effect with sched=none: left out.")
        return Choice("no_decay")
    recipe.notes.append(
        "timm numbers layers by the model's group_matcher, and we by its structure. Check them with "
        "hydra_optim.compare."
    )
    return Choice("layer_decay", layer_decay=layer_decay, min_scale=min_scale)


def _clip(file: Section, recipe: Recipe) -> Choice:
    limit, mode = file.number("clip_grad", None), file.choice("clip_mode", "norm", "norm", "value", "agc")
    if limit is None:
        return Choice("none")
    if mode == "norm":
        return Choice("global_norm", max_norm=limit)
    if mode == "value":
        return Choice("value", max_value=limit)
    recipe.notes.append("With clip_mode=agc, train.py spares the head's two parameters. Here they are clipped too.")
    return Choice("adaptive", clip_factor=limit)


def _read_adan_fork(file: Section, recipe: Recipe) -> None:
    """The keys that the Adan authors' copy of train.py adds."""
    if file.flag("bias_decay", False):
        recipe.grouping.keys.update(exempt_1d=False, exempt_hinted=False)
    if file.flag("no_prox", False):
        recipe.optimizer.keys["args"]["no_prox"] = True
    if max_norm := file.number("max_grad_norm", None):
        if recipe.clip.option != "none":
            file.refuse("max_grad_norm", "and clip_grad are two clips, and a config has one. Remove either.")
        recipe.clip = choices.global_clip(max_norm)


def _add_notes(file: Section, name: str, recipe: Recipe) -> None:
    if absent := [key for key in _DRIFTED_DEFAULTS if not file.has(key)]:
        recipe.notes.append(f"The file has no {some(absent, 8)}. timm 1.0's defaults are used; older versions differ.")
    if "muon" in name:
        recipe.notes.append("timm's Muon also orthogonalises embeddings and the head. Here they get its fallback.")
    if file.flag("model_ema", False):
        recipe.notes.append(
            "model_ema is the loop's job, and isn't imported. For the optimizer to keep the average, set "
            f"optimizer.ema_decay={file.number('model_ema_decay', 0.9998):g}."
        )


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
    keys = choices.warmup_in_epochs(recipe, warmup, warmup_lr=file.number("warmup_lr", 1e-5))
    keys["interval"] = "epoch" if per_epoch else "step"
    prefix = warmup if file.flag("warmup_prefix", False) else 0
    timing = _Timing(file.count("epochs", 300), warmup, prefix, per_epoch, keys)
    recipe.epochs = timing.epochs + timing.prefix
    schedule = readers[name](file, timing, recipe)
    if recipe.epochs != timing.epochs:
        recipe.notes.append(f"timm runs this for {recipe.epochs:g} epochs, not for epochs={timing.epochs}. Do so too.")
    file.ignore(*_KEYS_OF_SOME_SCHEDULES)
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
