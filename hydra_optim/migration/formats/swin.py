"""Microsoft's Swin Transformer, with SwinV2 and SimMIM."""

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError
from hydra_optim.migration.document import Section
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe

_REFERENCE_BATCH = 512  # the scripts scale every learning rate from this batch
_LINEAR_END = 0.01  # Swin's linear schedule ends at this share of the peak


def could_be(file: Section) -> bool:
    return file.has("TRAIN", "MODEL.TYPE", "MODEL.SWIN") and not file.has("SOLVER", "OPTIMIZER")


def is_certain(file: Section) -> bool:
    has_swin_model = str(file.peek("MODEL.TYPE")).startswith("swin")
    return has_swin_model or file.has("TRAIN.BASE_LR", "TRAIN.WARMUP_EPOCHS", "TRAIN.LR_SCHEDULER.NAME")


def read(file: Section, launch: Launch) -> Recipe:
    if file.has("LOCAL_RANK"):
        file.refuse("LOCAL_RANK", "marks a config that a run saved, already scaled. Import the one given to --cfg.")
    if launch.batch_size is None:
        raise ConfigError(
            "Swin scales its learning rates by the batch, and the file doesn't state the number of GPUs. Give "
            "batch_size (--batch-size): DATA.BATCH_SIZE x GPUs x accumulation steps."
        )
    scale = launch.batch_size / _REFERENCE_BATCH
    train = file.section("TRAIN")
    recipe = Recipe(epochs=train.count("EPOCHS", 300), batch_size=launch.batch_size)
    recipe.notes.append(
        "Swin sets the learning rate after each update, so it runs one update behind its curve. That lag isn't copied."
    )
    recipe.optimizer = _optimizer(train, scale)
    recipe.grouping = _grouping(train, recipe)
    recipe.schedule = _schedule(train, scale, recipe)
    recipe.clip = _clip(train, recipe)
    _note_model_code(file, recipe)
    train.ignore("START_EPOCH", "AUTO_RESUME", "ACCUMULATION_STEPS", "USE_CHECKPOINT", "MOE")
    train.refuse_unread()
    file.ignore("AMP_OPT_LEVEL")
    return recipe


def _optimizer(train: Section, scale: float) -> Choice:
    section = train.section("OPTIMIZER")
    name = section.choice("NAME", "adamw", "adamw", "sgd", "fused_adam", "fused_lamb")
    shared = {"lr": train.number("BASE_LR", 5e-4) * scale, "weight_decay": train.number("WEIGHT_DECAY", 0.05)}
    momentum = section.number("MOMENTUM", 0.9)
    betas, eps = section.get("BETAS", (0.9, 0.999), checks.BETAS), section.number("EPS", 1e-8)
    section.refuse_unread()
    if name == "sgd":
        return Choice("sgd", **shared, momentum=momentum, nesterov=True)
    return Choice(name, **shared, betas=betas, eps=eps)


def _grouping(train: Section, recipe: Recipe) -> Choice:
    layer_decay = train.get("LAYER_DECAY", 1.0, checks.DECAY)
    if layer_decay == 1:
        return Choice("no_decay")
    recipe.notes += [
        "Only main_simmim_ft.py reads TRAIN.LAYER_DECAY. If another script ran this file, set grouping=no_decay.",
        "SimMIM gives an absolute position embedding the head's learning rate. Here it gets the stem's.",
    ]
    return Choice("swin_layer_decay", layer_decay=layer_decay)


def _schedule(train: Section, scale: float, recipe: Recipe) -> Choice:
    section = train.section("LR_SCHEDULER")
    name = section.choice("NAME", "cosine", "cosine", "linear", "step", "multistep")
    has_layer_decay = recipe.grouping.option == "swin_layer_decay"
    warmup_epochs = train.number("WARMUP_EPOCHS", 20)
    warmup = choices.warmup_in_epochs(recipe, warmup_epochs, warmup_lr=train.number("WARMUP_LR", 5e-7) * scale)
    min_lr = train.number("MIN_LR", 5e-6) * scale
    is_prefix = section.flag("WARMUP_PREFIX", True)
    decay_epochs, decay_rate = section.number("DECAY_EPOCHS", 30), section.number("DECAY_RATE", 0.1)
    table = choices.drops(section.numbers("MULTISTEPS", []), section.number("GAMMA", 0.1))
    section.refuse_unread()

    if name == "linear":
        if has_layer_decay and warmup:
            recipe.notes.append("Swin starts every layer at TRAIN.WARMUP_LR. Here layer decay scales that start too.")
        return Choice("linear", **warmup, min_lr=_LINEAR_END * recipe.optimizer.keys["lr"])
    keys = {**warmup, "shared_limits": has_layer_decay}
    if name == "cosine":
        if is_prefix and warmup:
            recipe.notes.append(
                "Swin before October 2022 and microsoft/SimMIM count the cosine from update 0. For such a run, set "
                "schedule.warmup_mode=jump."
            )
        return Choice("cosine", **keys, warmup_mode="before" if is_prefix else "jump", min_lr=min_lr)
    if name == "step":
        return Choice("step", every=choices.epochs(decay_epochs), gamma=decay_rate, **keys, warmup_mode="jump")
    if not table:
        section.refuse("MULTISTEPS", "is empty, and the multistep schedule needs it.")
    mode = choices.mode_for_table(table, warmup_epochs, "jump")
    return choices.stepwise(recipe, table, "epoch", **keys, warmup_mode=mode)


def _clip(train: Section, recipe: Recipe) -> Choice:
    max_norm = train.get("CLIP_GRAD", 5.0, checks.optional(checks.NON_NEGATIVE))
    if max_norm == 0:
        recipe.notes.append("TRAIN.CLIP_GRAD=0 means no clip, as in SimMIM's scripts. main.py zeroes the gradients.")
    return choices.global_clip(max_norm)


def _note_model_code(file: Section, recipe: Recipe) -> None:
    if "simmim_pretrain" in str(file.peek("MODEL.NAME")) or file.has("DATA.MASK_RATIO"):
        recipe.notes.append(
            "SimMIM's pre-training wrapper loses the encoder's keyword hints, so it decays the position-bias tables "
            "(in SwinV2, logit_scale and cpb_mlp). To decay them here too, set grouping.exempt_hinted=false "
            "grouping.exempt_keywords=mask_token."
        )
    if file.peek("MODEL.TYPE") == "swin_moe":
        recipe.notes.append("main_moe.py divides the experts' gradients by the number of GPUs. Keep that in your loop.")
