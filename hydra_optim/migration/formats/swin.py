"""Microsoft's Swin Transformer, with SwinV2 and SimMIM."""

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError
from hydra_optim.migration.formats import choices
from hydra_optim.migration.recipe import Choice, Launch, Recipe
from hydra_optim.migration.section import Section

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
    recipe.grouping = _grouping(file, train, recipe.optimizer.keys["lr"])
    recipe.schedule = _schedule(train, scale, recipe, launch)
    recipe.clip = _clip(train, recipe)
    if file.peek("MODEL.TYPE") == "swin_moe":
        recipe.notes.append("main_moe.py divides the experts' gradients by the number of GPUs. Keep that in your loop.")
    train.ignore("WARMUP_LR", "MIN_LR")  # not every schedule reads them
    train.ignore("START_EPOCH", "AUTO_RESUME", "ACCUMULATION_STEPS", "USE_CHECKPOINT", "MOE")
    train.refuse_unread()
    return recipe


def _optimizer(train: Section, scale: float) -> Choice:
    section = train.section("OPTIMIZER")
    name = section.choice("NAME", "adamw", "adamw", "sgd", "fused_adam", "fused_lamb")
    shared = {"lr": train.number("BASE_LR", 5e-4) * scale, "weight_decay": train.number("WEIGHT_DECAY", 0.05)}
    section.ignore("MOMENTUM", "BETAS", "EPS")
    section.refuse_unread()
    if name == "sgd":
        return Choice("sgd", **shared, momentum=section.number("MOMENTUM", 0.9), nesterov=True)
    return Choice(
        name, **shared, betas=section.get("BETAS", (0.9, 0.999), checks.BETAS), eps=section.number("EPS", 1e-8)
    )


def _grouping(file: Section, train: Section, lr: float) -> Choice:
    """The script chooses the grouping, and the project's files name theirs in MODEL.NAME."""
    name = str(file.peek("MODEL.NAME"))
    layer_decay = train.get("LAYER_DECAY", 1.0, checks.DECAY)
    if layer_decay != 1:
        if "simmim_finetune" not in name:
            train.refuse(
                "LAYER_DECAY",
                "is read only by main_simmim_ft.py. If that script ran this file, give the override "
                "(--set) MODEL.NAME=simmim_finetune. If main.py did, give TRAIN.LAYER_DECAY=1.",
            )
        rules = {"positions": {"match": "*absolute_pos_embed", "lr": lr, "optional": True}}  # SimMIM's head has it
        has_positions = file.peek("MODEL.SWIN.APE") or file.peek("MODEL.SWINV2.APE")
        return Choice("swin_layer_decay", layer_decay=layer_decay, rules=rules if has_positions else None)
    if "simmim_pretrain" in name or file.has("DATA.MASK_RATIO"):
        # The pre-training wrapper loses the encoder's keyword hints, so it decays the position-bias tables.
        rules = {"tokens": {"match": ["*mask_token", "*absolute_pos_embed"], "weight_decay": 0.0, "optional": True}}
        return Choice("no_decay", exempt_hinted=False, rules=rules)
    return Choice("no_decay")


def _schedule(train: Section, scale: float, recipe: Recipe, launch: Launch) -> Choice:
    section = train.section("LR_SCHEDULER")
    name = section.choice("NAME", "cosine", "cosine", "linear", "step", "multistep")
    section.ignore("WARMUP_PREFIX", "DECAY_EPOCHS", "DECAY_RATE", "MULTISTEPS", "GAMMA")
    section.refuse_unread()
    has_layer_decay = recipe.grouping.option == "swin_layer_decay"
    warmup_epochs = train.number("WARMUP_EPOCHS", 20)
    start = train.number("WARMUP_LR", 5e-7) * scale if warmup_epochs else None
    warmup = choices.warmup_in_epochs(recipe, warmup_epochs, warmup_lr=start)

    if name == "linear":
        if has_layer_decay and start:
            train.refuse(
                "WARMUP_LR",
                "is the same for every layer while the linear schedule's end isn't, which can't be expressed. To "
                "start from 0, give the override (--set) TRAIN.WARMUP_LR=0.",
            )
        return Choice("linear", **warmup, min_lr=_LINEAR_END * recipe.optimizer.keys["lr"])
    keys = {**warmup, "shared_limits": has_layer_decay}
    if name == "cosine":
        mode = "jump" if warmup and not _is_warmup_a_prefix(section, recipe, launch) else "before"
        return Choice("cosine", **keys, warmup_mode=mode, min_lr=train.number("MIN_LR", 5e-6) * scale)
    if name == "step":
        every = choices.epochs(section.number("DECAY_EPOCHS", 30))
        return Choice("step", every=every, gamma=section.number("DECAY_RATE", 0.1), **keys, warmup_mode="jump")
    table = choices.drops(section.numbers("MULTISTEPS", []), section.number("GAMMA", 0.1))
    if not table:
        section.refuse("MULTISTEPS", "is empty, and the multistep schedule needs it.")
    mode_in_table = choices.mode_for_table(table, warmup_epochs, "jump")
    return choices.stepwise(recipe, table, "epoch", **keys, warmup_mode=mode_in_table)


def _is_warmup_a_prefix(section: Section, recipe: Recipe, launch: Launch) -> bool:
    """Swin gained this key in October 2022. Older checkouts, their forks and microsoft/SimMIM have the same files."""
    folders = [launch.folder.resolve(), *launch.folder.resolve().parents] if launch.folder else []
    script = next((path for folder in folders if (path := folder / "lr_scheduler.py").is_file()), None)
    if script:
        return section.flag("WARMUP_PREFIX", b"WARMUP_PREFIX" in script.read_bytes())
    if not section.has("WARMUP_PREFIX"):
        recipe.notes.append(
            "Swin before October 2022 and microsoft/SimMIM count the cosine from update 0. For such a run, give "
            "the override (--set) TRAIN.LR_SCHEDULER.WARMUP_PREFIX=False."
        )
    return section.flag("WARMUP_PREFIX", True)


def _clip(train: Section, recipe: Recipe) -> Choice:
    max_norm = train.get("CLIP_GRAD", 5.0, checks.optional(checks.NON_NEGATIVE))
    if max_norm == 0:
        recipe.notes.append("TRAIN.CLIP_GRAD=0 means no clip, as in SimMIM's scripts. main.py zeroes the gradients.")
    return choices.global_clip(max_norm)
