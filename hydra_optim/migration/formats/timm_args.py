"""The `args.yaml` that timm's train.py saves, or a file given to its `--config`."""

import math
import re
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some
from hydra_optim.migration.formats import common, timm_schedules
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import Section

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


def could_be(file: Section) -> bool:
    return file.has("opt", "sched", "lr", "lr_base", "weight_decay", "warmup_epochs")


def is_certain(file: Section) -> bool:
    return isinstance(file.peek("opt"), str) and isinstance(file.peek("sched"), str)


def read(file: Section, launch: Launch) -> Recipe:
    batch_per_device = file.count("batch_size", 128) * file.count("grad_accum_steps", 1)
    recipe = Recipe(batch_size=launch.batch_size, batch_per_device=batch_per_device)
    name = file.get("opt", "sgd", checks.text).lower()
    recipe.optimizer = _optimizer(file, name, _lr(file, name, launch))
    recipe.schedule = timm_schedules.read(file, recipe)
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
        recipe.clip = common.global_clip(max_norm)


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
