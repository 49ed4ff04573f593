"""transformers' `TrainingArguments`: the object, or its keys in YAML or JSON as TRL and LLaMA-Factory keep them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra_optim.config import checks
from hydra_optim.errors import some
from hydra_optim.migration.document import load
from hydra_optim.migration.formats import choices, projects
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import REQUIRED, Section, as_literal, whole

_ADAMW = (
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"),
    *("adamw_apex_fused", "paged_adamw_32bit"),
)
_ADAMW_IN_8_BITS = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_LION = ("lion_32bit", "paged_lion_32bit")

# Switches that replace Trainer's optimizer: its own old one, and LLaMA-Factory's.
_OTHER_OPTIMIZERS = (
    *("adafactor", "use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon"),
    *("use_mca", "use_megatron_bridge"),
)
_FREEZING_SWITCHES = ("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model")

# What `Trainer.get_decay_parameter_names` leaves out.
_EXEMPTIONS: dict[str, dict[str, Any]] = {
    "layer_norms": {"module_type": "LayerNorm", "weight_decay": 0.0, "optional": True},
    "biases_and_norms": {
        "match": r"re:(?i)bias|layernorm|rmsnorm|(^|[._])norm($|\.)",
        "weight_decay": 0.0,
        "optional": True,
    },
}
_WSD_SHAPES = {"cosine": "cosine", "linear": "linear", "1-sqrt": "sqrt"}


def could_be(file: Section) -> bool:
    return is_certain(file) or file.has("learning_rate", "max_steps", "gradient_accumulation_steps")


def is_certain(file: Section) -> bool:
    return file.has("per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type")


def doubts(file: Section, project_ids: tuple[str, ...]) -> list[str]:
    signs = projects.signs_of_a_fork(file, project_ids)
    if "learning_rate" in file.assumed and not _is_llama_factorys(file):
        signs.append("each of TRL's classes has its own learning_rate (2e-5 for SFT, 1e-6 for DPO and GRPO)")
    return signs


def _is_llama_factorys(file: Section) -> bool:
    return file.has("stage", "finetuning_type")


def read(file: Section, launch: Launch) -> Recipe:
    recipe = Recipe(batch_size=launch.batch_size)
    max_steps = file.given("max_steps", whole(-1)) or 0
    if max_steps > 0:
        recipe.updates = max_steps
    else:
        recipe.epochs = file.get("num_train_epochs", 3.0, checks.POSITIVE)
    if per_device := file.given("per_device_train_batch_size", whole()):
        recipe.batch_per_device = per_device * (file.given("gradient_accumulation_steps", whole()) or 1)
    recipe.optimizer = _optimizer(file, recipe)
    recipe.grouping = Choice("none", rules={**_EXEMPTIONS, **_lora_plus(file)})
    recipe.schedule = _schedule(file, recipe)
    max_norm = file.get("max_grad_norm", 1.0, checks.optional(checks.REAL)) or 0
    recipe.clip = choices.global_clip(max(max_norm, 0))
    _check_deepspeed(file, launch, max_norm)
    _note_frozen_parts(file, recipe)
    file.ignore(*(key for key in file.unread() if _value(file, key) is None or _value(file, key) is False))  # off
    return recipe


def _value(file: Section, key: str) -> Any:
    """`to_sanitized_dict` writes None, lists and dicts as text."""
    return as_literal(file.peek(key))


def _note_frozen_parts(file: Section, recipe: Recipe) -> None:
    keys = ["finetuning_type=freeze"] if file.peek("finetuning_type") == "freeze" else []
    keys += [key for key in _FREEZING_SWITCHES if file.peek(key)]
    if keys:
        recipe.notes.append(
            f"LLaMA-Factory applies {some(keys)} when it loads the model, and what it freezes stays frozen. With a "
            "model loaded in another way, set grouping.freeze."
        )


def _optimizer(file: Section, recipe: Recipe) -> Choice:
    for key in _OTHER_OPTIMIZERS:
        if file.given(key, checks.flag):
            file.refuse(key, "replaces Trainer's optimizer with one that can't be imported.")
    if str(file.peek("optim")).lower() == "adamw_hf":
        file.refuse(
            "optim",
            "is transformers' former AdamW, which adds eps before the bias correction and decays after the update. "
            "For the nearest, torch's, give the override (--set) optim=adamw_torch.",
        )
    name = file.choice("optim", "adamw_torch", *_ADAMW, *_ADAMW_IN_8_BITS, *_LION, "sgd", "rmsprop")
    shared = {"lr": file.number("learning_rate", 5e-5), "weight_decay": file.number("weight_decay", 0.0)}
    if name in ("sgd", "rmsprop"):
        return Choice(name, **shared, **{"momentum": 0.0, **_optim_args(file)})
    if _value(file, "optim_args"):
        recipe.notes.append(f"Trainer gives {name} none of optim_args: left out.")
    betas = [file.number("adam_beta1", 0.9), file.number("adam_beta2", 0.999)]
    if name in _LION:
        return Choice("lion", **shared, betas=betas)
    state_bits = None
    if name in _ADAMW_IN_8_BITS:
        state_bits = 8
        recipe.notes.append(f"The state has 8 bits in our own format, and not in that of optim={name}.")
    return Choice("adamw", **shared, betas=betas, eps=file.number("adam_epsilon", 1e-8), state_bits=state_bits)


def _optim_args(file: Section) -> dict[str, Any]:
    """`momentum=0.9, nesterov=true` as keys of ours, which have torch's names."""
    pairs = [pair.partition("=") for pair in str(_value(file, "optim_args") or "").replace(" ", "").split(",") if pair]
    given = Section({key: value for key, _, value in pairs}, "optim_args.", file)
    is_sgd = str(file.peek("optim")).lower() == "sgd"
    numbers, flag = (("momentum", "dampening"), "nesterov") if is_sgd else (("momentum", "alpha", "eps"), "centered")
    keys = {key: given.given(key, checks.NON_NEGATIVE) for key in numbers}
    keys[flag] = given.given(flag, checks.flag)
    given.ignore("weight_decay")  # Trainer's groups each have their own
    given.refuse_unread()
    return {key: value for key, value in keys.items() if value is not None}


def _lora_plus(file: Section) -> dict[str, dict[str, Any]]:
    """LLaMA-Factory's LoRA+, which speeds up each adapter's second matrix and all vectors."""
    ratio = file.given("loraplus_lr_ratio", checks.POSITIVE)
    if ratio is None:
        return {}
    embeddings = "*lora_embedding_B*"
    return {
        "lora_b": {"match": "*lora_B*", "lr_mult": ratio},
        "vectors": {"ndim": 1, "exclude": ["*lora_B*", embeddings], "lr_mult": ratio, "optional": True},
        "lora_embeddings": {"match": embeddings, "lr": file.number("loraplus_lr_embedding", 1e-6), "optional": True},
    }


def _check_deepspeed(file: Section, launch: Launch, max_norm: float) -> None:
    """DeepSpeed's own config wins over the arguments."""
    config = file.given("deepspeed", lambda value: value)
    if not config:
        return
    drop = "give the override (--set) deepspeed=None"
    if not isinstance(config, dict):
        folders = [Path(), launch.folder, *launch.folder.resolve().parents] if launch.folder else [Path()]
        path = next((folder / str(config) for folder in folders if (folder / str(config)).is_file()), None)
        if path is None:
            file.refuse("deepspeed", f"isn't found. If that file has no optimizer and no scheduler, {drop}.")
        config = load(path)
    if "optimizer" in config or "scheduler" in config:
        file.refuse(
            "deepspeed",
            "has its own optimizer or scheduler, which DeepSpeed builds in another way than Trainer. To import what "
            f"Trainer would build without it, {drop}.",
        )
    if config.get("gradient_clipping") not in ("auto", max_norm):
        file.refuse(
            "deepspeed", f"decides the clip, and doesn't follow max_grad_norm. Set that to the run's clip, and {drop}."
        )


def _schedule(file: Section, recipe: Recipe) -> Choice:
    curves: dict[str, Callable[[Section, Recipe, dict[str, Any]], Choice]] = {
        "linear": lambda kwargs, recipe, warmup: Choice("linear", **warmup),
        "constant_with_warmup": lambda kwargs, recipe, warmup: Choice("constant", **warmup),
        "cosine": _cosine,
        "cosine_with_min_lr": _cosine_with_min_lr,
        "cosine_with_restarts": _restarts,
        "polynomial": _polynomial,
        "inverse_sqrt": _inverse_sqrt,
        "warmup_stable_decay": _wsd,
    }
    name = file.choice("lr_scheduler_type", "linear", *curves, "constant", "reduce_lr_on_plateau")
    kwargs = file.section("lr_scheduler_kwargs")
    if name == "warmup_stable_decay" and _is_llama_factorys(file):
        kwargs.count("num_stable_steps", least=0)  # without it, LLaMA-Factory takes a third of the run
    if name in curves:
        schedule = curves[name](kwargs, recipe, _warmup(file, recipe))
    else:
        schedule = Choice("constant") if name == "constant" else _plateau(kwargs)
        if _value(file, "warmup_steps") or _value(file, "warmup_ratio"):
            recipe.notes.append(f"Trainer gives lr_scheduler_type={name} no warm-up: left out.")
    kwargs.refuse_unread()
    return schedule


def _warmup(file: Section, recipe: Recipe) -> dict[str, Any]:
    """`warmup_steps` wins over the older `warmup_ratio`. Below 1 it is a share too."""
    has_ratio = _value(file, "warmup_ratio") is not None
    length = file.given("warmup_steps", checks.NON_NEGATIVE) if has_ratio else file.number("warmup_steps", 0)
    if length and length >= 1:
        return {"warmup": int(length), "warmup_factor": 0.0}
    share = length or file.given("warmup_ratio", checks.UNIT)
    if not share:
        return {}
    return {"warmup": "100%" if share == 1 else share, "warmup_factor": 0.0, "warmup_rounding": "up"}


def _warmup_updates(warmup: dict[str, Any], recipe: Recipe) -> int | None:
    """None if it is a share of a run whose updates the file doesn't tell."""
    length = warmup.get("warmup", 0)
    if isinstance(length, int):
        return length
    return math.ceil(recipe.updates * length) if recipe.updates and isinstance(length, float) else None


def _cosine(kwargs: Section, recipe: Recipe, warmup: dict[str, Any]) -> Choice:
    if kwargs.given("num_cycles", checks.REAL) not in (None, 0.5):
        kwargs.refuse("num_cycles", "can't be imported: our cosine is half a cycle.")
    return Choice("cosine", **warmup)


def _cosine_with_min_lr(kwargs: Section, recipe: Recipe, warmup: dict[str, Any]) -> Choice:
    min_lr, share = kwargs.given("min_lr", checks.NON_NEGATIVE), kwargs.given("min_lr_rate", checks.UNIT)
    if (min_lr is None) == (share is None):
        kwargs.refuse("min_lr", "or min_lr_rate is needed, and not both. Trainer refuses this too.")
    schedule = _cosine(kwargs, recipe, warmup)
    schedule.keys["min_lr"] = share * recipe.optimizer.keys["lr"] if min_lr is None else min_lr
    return schedule


def _restarts(kwargs: Section, recipe: Recipe, warmup: dict[str, Any]) -> Choice:
    cycles = kwargs.count("num_cycles", 1)
    if cycles == 1:
        return Choice("cosine", **warmup)
    start = _warmup_updates(warmup, recipe)
    if recipe.updates is None or start is None or (recipe.updates - start) % cycles:
        kwargs.refuse(
            "num_cycles",
            "can be expressed only if each cycle is a whole number of updates. Give the override (--set) max_steps, "
            "such that it divides the updates after the warm-up.",
        )
    return Choice("cosine_restarts", **warmup, period=(recipe.updates - start) // cycles)


def _polynomial(kwargs: Section, recipe: Recipe, warmup: dict[str, Any]) -> Choice:
    return Choice("poly", **warmup, power=kwargs.number("power", 1.0), min_lr=kwargs.number("lr_end", 1e-7))


def _inverse_sqrt(kwargs: Section, recipe: Recipe, warmup: dict[str, Any]) -> Choice:
    return Choice("inverse_sqrt", **warmup, timescale=kwargs.given("timescale", whole()))


def _wsd(kwargs: Section, recipe: Recipe, warmup: dict[str, Any]) -> Choice:
    decay, shape = kwargs.count("num_decay_steps", REQUIRED), kwargs.choice("decay_type", "cosine", *_WSD_SHAPES)
    kwargs.choice("warmup_type", "linear", "linear")
    floor = kwargs.get("min_lr_ratio", 0, checks.UNIT)
    keys = _cosine(kwargs, recipe, warmup).keys
    if warmup:
        keys["warmup_factor"] = floor
    if (stable := kwargs.given("num_stable_steps", whole(0))) is not None:
        start = _warmup_updates(warmup, recipe)
        if start is None:
            kwargs.refuse("num_stable_steps", "needs the warm-up in updates. Give the override (--set) max_steps.")
        keys["duration"] = start + stable + decay
    return Choice("wsd", **keys, decay=decay, shape=_WSD_SHAPES[shape], min_lr=floor * recipe.optimizer.keys["lr"])


def _plateau(kwargs: Section) -> Choice:
    """The arguments of torch's `ReduceLROnPlateau`, whose defaults are ours."""
    keys = {key: kwargs.given(key, checks.text) for key in ("mode", "threshold_mode")}
    keys |= {key: kwargs.given(key, checks.NON_NEGATIVE) for key in ("factor", "threshold", "min_lr")}
    keys |= {key: kwargs.given(key, whole(0)) for key in ("patience", "cooldown")}
    kwargs.ignore("verbose")
    return Choice("plateau", **keys, shared_min_lr=bool(keys["min_lr"]))
