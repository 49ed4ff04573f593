"""Earlier formats of schedulers' pickles and state dicts, and of what stages left on a model."""

import json
from typing import Any

# The keys that some earlier release's schedules lacked, with the values that match its behaviour.
_LATER_KEYS = {
    "schedule.warmup_factor": 0.01,
    "schedule.warmup_end_lr": None,
    "schedule.warmup_mode": "before",
    "schedule.warmup_shape": "linear",
    "schedule.warmup_interval": None,
    "schedule.warmup_inclusive": False,
    "schedule.warmup_rounding": "nearest",
    "schedule.shared_limits": False,
    "schedule.shared_min_lr": False,
}


def state_dict(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state dict in today's format."""
    config = {**_LATER_KEYS, **json.loads(state["config"])}
    if state["version"] == 1:
        config = {"stages": {}, "lrs_by_hand": {}, **config, "lr": None, "past_warmup": None, "past_stages": {}}
    return {**state, "version": 2, "config": json.dumps(config)}


def pickled(state: dict[str, Any]) -> dict[str, Any]:
    """What a scheduler pickles today. Earlier releases pickled its attributes."""
    if "_settings" not in state:
        return state
    settings, clock, groups = state["_settings"], state["_clock"], state["optimizer"].param_groups
    keys = {name: value for name, value in vars(settings).items() if not name.startswith("_")}
    lengths = {"total_steps": clock.total_steps, "steps_per_epoch": clock.steps_per_epoch}
    stages = [vars(stage) for stage in state.get("stages", [])]
    written = state["_written"].lrs if "_written" in state else []
    lrs = [[scheduled, float(group["lr"])] for scheduled, group in zip(written, groups, strict=False)]
    config = {
        "schedule": settings.option,
        **{f"schedule.{name}": value for name, value in keys.items()},
        **lengths,
        "stages": {group.get("name", at): stage for at, (group, stage) in enumerate(zip(groups, stages, strict=False))},
        "lrs_by_hand": {index: pair for index, pair in enumerate(lrs) if pair[0] != pair[1]},
    }
    plateau = state.get("_stalls") or state.get("_counts")
    counts = vars(plateau) if plateau else {}
    return {
        "optimizer": state["optimizer"],
        "_target_": f"hydra_optim.schedules.options.{settings.option}",
        "keys": keys,
        "lengths": lengths,
        "stages": stages,
        "switch": _switch_arguments(state.get("_switch_stages"), stages),
        "state_dict": {"version": 1, "last_epoch": state["last_epoch"], "stalls": counts, "config": json.dumps(config)},
    }


def _switch_arguments(switch: Any, stages: list[dict[str, Any]]) -> dict[str, Any] | None:
    if switch is None:
        return None
    by_layer = switch._norm_stats._stages_by_layer if switch._norm_stats else {}
    norm_layers = [(layer, [stages.index(vars(stage)) for stage in own]) for layer, own in by_layer.items()]
    return {"norm_layers": norm_layers, "ddp_allows_unused": switch._ddp_allows_unused}


def take_stage_marks(module: Any) -> tuple[list[str], bool | None]:
    """Remove the old marks of stages. Returns the names of staged parameters, and whether statistics were held."""
    hold = vars(module).pop("_hydra_optim_stats_hold", None)
    for handle in hold.handles if hold else ():
        handle.remove()
    return vars(module).pop("_hydra_optim_staged", []), hold.active if hold else None


class _OldStatisticsHold:
    """The hooks of `freeze_norm_stats` in an old pickle. They must work in a model that is loaded alone."""

    active: bool
    _leaves_eval_after: bool

    def _before_forward(self, layer: Any, _inputs: Any) -> None:
        if self.active and layer.training:
            layer.training, self._leaves_eval_after = False, True

    def _after_forward(self, layer: Any, _inputs: Any, _output: Any) -> None:
        if self._leaves_eval_after:
            layer.training, self._leaves_eval_after = True, False


class _OldPart:
    """Receives the attributes of a part of an old scheduler."""


_OPTIONS = "hydra_optim.schedules.options"
_FIRST_OPTIONS = (
    *("Constant", "Cosine", "CosineRestarts", "Poly", "Linear", "Multistep", "Piecewise", "Exponential", "Cyclic"),
    *("OneCycle", "WSD", "InverseSqrt", "Plateau"),
)
OLD_CLASSES: dict[str, Any] = {  # see `old_classes`
    **{f"hydra_optim.config.schemas.schedule.{name}": f"{_OPTIONS}:{name}" for name in _FIRST_OPTIONS},
    "hydra_optim.config.schemas.schedule.Step": f"{_OPTIONS}:StepDecay",
    f"{_OPTIONS}.Step": f"{_OPTIONS}:StepDecay",
    "hydra_optim.schedules.stage.Stage": "hydra_optim.schedules.timing:Stage",
    "hydra_optim.schedules.stalls.Stalls": _OldPart,
    "hydra_optim.schedules.saving.PlateauCounts": _OldPart,
    "hydra_optim.schedules.epoch_stepping.EpochStepping": _OldPart,
    "hydra_optim.schedules.group_lrs.WrittenLrs": _OldPart,
    "hydra_optim.schedules.uncounted.UncountedUpdates": _OldPart,
    "hydra_optim.stages.switching.StageSwitch": _OldPart,
    "hydra_optim.stages.norm_stats.NormStats": _OldPart,
    "hydra_optim.stages.norm_stats._Hold": _OldStatisticsHold,
}
