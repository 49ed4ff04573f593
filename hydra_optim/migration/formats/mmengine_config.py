"""OpenMMLab's mmengine: the optimizer, its wrapper, the run's length and the hooks."""

import re
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError
from hydra_optim.migration.formats import mmengine_groups, mmengine_schedules
from hydra_optim.migration.formats.mmengine_types import class_name, read_type
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import OPTIMIZER_WORDS, REQUIRED, Section, whole

_ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
# By class: our option, and the class's defaults for the arguments that the option has too.
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("sgd", {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0}),
    "Adam": ("adam", {**_ADAM_DEFAULTS, "amsgrad": False}),
    "AdamW": ("adamw", {**_ADAM_DEFAULTS, "amsgrad": False, "weight_decay": 0.01}),
    "RAdam": ("radam", {**_ADAM_DEFAULTS, "decoupled_weight_decay": False}),
    "NAdam": ("nadam", {**_ADAM_DEFAULTS, "decoupled_weight_decay": False, "momentum_decay": 0.004}),
    "RMSprop": ("rmsprop", {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False, "weight_decay": 0.0}),
    "Lamb": ("lamb", {**_ADAM_DEFAULTS, "eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1.0}),
}
_PRECISION_KEYS = ("loss_scale", "dtype", "use_fsdp", "opt_level")  # of the wrappers for mixed precision
_HOOKS_THAT_CHANGE_UPDATES = ("SimSiamHook", "SwAVHook")  # though their names don't say so
_KEYS_OF_MMCV_1 = ("lr_config", "optimizer_config")


def is_certain(file: Section) -> bool:
    return file.has("optim_wrapper", "param_scheduler", "default_scope", *_KEYS_OF_MMCV_1)


def read(file: Section, launch: Launch) -> Recipe:
    _check_layout(file)
    wrapper = file.section("optim_wrapper")
    if not wrapper.has("optimizer"):
        file.refuse("optim_wrapper", "holds several optimizers or none. Import each from a config of its own.")
    read_type(wrapper, "OptimWrapper", "AmpOptimWrapper", "ApexOptimWrapper", default="OptimWrapper")
    accumulation = wrapper.given("accumulative_counts", whole()) or 1
    recipe = Recipe(batch_size=launch.batch_size)
    if per_device := file.section("train_dataloader").given("batch_size", whole()):
        recipe.batch_per_device = per_device * accumulation
    _read_length(file.section("train_cfg"), recipe, accumulation)

    recipe.optimizer = _optimizer(wrapper.section("optimizer"))
    scale = _read_auto_scale(file.section("auto_scale_lr"), recipe, accumulation)
    recipe.optimizer.keys["lr"] *= scale
    recipe.grouping = mmengine_groups.read(file, wrapper, recipe, scale)
    recipe.schedule = mmengine_schedules.read(file, recipe, accumulation)
    recipe.clip = _clip(wrapper.section("clip_grad"))
    _read_hooks(file, recipe, accumulation)
    wrapper.ignore(*_PRECISION_KEYS, "_scope_")
    wrapper.refuse_unread()
    if not file.has("param_scheduler"):
        file.refuse_misspelt()
    file.ignore(*file.unread())  # mmengine's Runner reads no other top-level key: they are the file's variables
    return recipe


def _check_layout(file: Section) -> None:
    if file.has("_base_"):
        file.refuse("_base_", "isn't followed here. Pass import_config what mmengine's Config.fromfile gives.")
    if not file.has("optim_wrapper"):
        if file.has(*_KEYS_OF_MMCV_1):
            raise ConfigError(
                "This is a config for mmcv 1.x (lr_config, optimizer_config), whose schedules differ from mmengine's "
                "and aren't imported. Write the config yourself, and check it with hydra_optim.compare."
            )
        raise ConfigError("optim_wrapper is missing or None, so this config trains nothing.")
    if "DeepSpeed" in class_name(file.peek("strategy.type")):
        file.refuse("strategy", "has DeepSpeed clip and step in place of optim_wrapper, which isn't imported.")


def _read_length(loop: Section, recipe: Recipe, accumulation: int) -> None:
    if loop.has("max_iters"):
        recipe.updates = -(-loop.count("max_iters") // accumulation)
    else:
        recipe.epochs = loop.count("max_epochs")


def _optimizer(section: Section) -> Choice:
    if class_name(section.peek("type")) == "LARS":
        section.refuse(
            "type", "can't be expressed: unlike ours, mmpretrain's LARS has the learning rate inside the momentum."
        )
    option, defaults = _OPTIMIZERS[read_type(section, *_OPTIMIZERS)]
    keys = {"lr": section.number("lr")}
    for key, default in defaults.items():
        if isinstance(default, bool):
            keys[key] = section.given(key, checks.flag)
        else:
            keys[key] = section.get(key, default, checks.BETAS if key == "betas" else checks.NON_NEGATIVE)
    section.ignore("foreach", "fused", "capturable")
    section.refuse_unread()
    return Choice(option, **keys)


def _read_auto_scale(section: Section, recipe: Recipe, accumulation: int) -> float:
    """The factor on the learning rates. mmengine's batch leaves out accumulation."""
    is_enabled, base = section.given("enable", checks.flag), section.given("base_batch_size", whole())
    section.refuse_unread()
    if not is_enabled:
        recipe.base_batch_size = base and base * accumulation
        return 1.0
    if recipe.batch_size is None:
        section.refuse(
            "enable",
            "scales the learning rate by the batch, and the file doesn't state the number of GPUs. Give batch_size "
            "(--batch-size): train_dataloader.batch_size x GPUs x accumulative_counts.",
        )
    return float(recipe.batch_size / accumulation / section.count("base_batch_size"))


def _clip(section: Section) -> Choice:
    if not section.names():
        return Choice("none")
    if section.choice("type", "norm", "norm", "value") == "value":
        clip = Choice("value", max_value=section.get("clip_value", REQUIRED, checks.POSITIVE))
    else:
        max_norm = section.get("max_norm", REQUIRED, checks.POSITIVE)
        clip = Choice("global_norm", max_norm=max_norm, norm_type=section.given("norm_type", checks.norm_order))
    section.ignore("error_if_nonfinite", "foreach")
    section.refuse_unread()
    return clip


def _read_hooks(file: Section, recipe: Recipe, accumulation: int) -> None:
    default_hooks = file.section("default_hooks")
    if "param_scheduler" in default_hooks.names():
        read_type(default_hooks.section("param_scheduler"), "ParamSchedulerHook")
    for hook in file.sections("custom_hooks"):
        name = class_name(hook.peek("type"))
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
        if name == "EMAHook":
            _read_average(hook, recipe, accumulation)
        elif name in _HOOKS_THAT_CHANGE_UPDATES or (OPTIMIZER_WORDS.search(words) and name != "WarmupParamHook"):
            hook.refuse(
                "type",
                "may change learning rates or gradients in its own code. Drop it with an override (--set "
                "'~custom_hooks.N'), and add what it does as grouping.rules.",
            )


def _read_average(hook: Section, recipe: Recipe, accumulation: int) -> None:
    """The average changes no update. Ours is the hook's plain one, so any other stays the hook's job."""
    is_plain = class_name(hook.peek("ema_type")) in ("", "ExponentialMovingAverage")
    starts_late = hook.peek("begin_iter") or hook.peek("begin_epoch")
    if is_plain and not starts_late and (hook.peek("interval") or 1) == accumulation:
        recipe.optimizer.keys["ema_decay"] = 1 - hook.get("momentum", 0.0002, checks.UNIT)
        recipe.notes.append("The optimizer keeps EMAHook's average now: validate inside optimizer.averaged().")
    else:
        recipe.notes.append(
            "EMAHook has its own timing, so its average stays your loop's job. optimizer.ema_decay keeps a plain one."
        )
