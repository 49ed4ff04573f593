"""What each layer really did: the size of its updates, and of its gradients."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError
from hydra_optim.grouping.conventions import Convention
from hydra_optim.grouping.levels import Level, combine, number_trunks
from hydra_optim.grouping.plan import Plan
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.tuning.measurement import Measurement, Squares

_SHORTEST_INTERVAL = 20  # updates. On a tiny model a measurement costs a fifth of an update, or 1% at this rate
_INTERVALS_PER_POWER_OF_TEN = 20  # every 50 updates up to 1,000, every 500 up to 10,000: a long run's rows stay few


@dataclass(frozen=True)
class Layer:
    """A level of the model, or a parameter group where there is no level."""

    name: str
    trunk: str = ""
    level: int | None = None


class LayerMonitor:
    """Now and then, measure each level's update against its weights, and its gradient norm.

    It works through the optimizer's step hooks, and changes no number of the training. Save its `state_dict()` in your
    checkpoint, and a resumed run records the same rows. With sharded parameters, every rank needs a monitor.
    Under DeepSpeed it records nothing.

    Args:
        optimizer: From `build`, or any torch optimizer.
        on_row: Gets each measurement, as JSON's types: `update` counts the calls of `optimizer.step()`, and `layers`
            lists `name`, `trunk`, `level`, `update_ratio`, `grad_norm` and `weight_norm`, from stem to head.
        plan: From `hydra_optim.plan`. Without it, or if no levels are found in its model, a layer is a parameter group.
        every: The updates between two measurements. By default 20 up to update 100, 50 up to 1,000, 500 up to 10,000,
            and so on. A skipped update gives no row.

    >>> import hydra_optim
    >>> model, rows = torch.nn.Linear(4, 1, bias=False), []
    >>> optimizer, _ = hydra_optim.build(hydra_optim.compose(["schedule=constant"]), model)
    >>> monitor = LayerMonitor(optimizer, rows.append, every=1)
    >>> model(torch.ones(4)).backward(); optimizer.step()
    >>> rows[0]["update"], rows[0]["layers"][0]["grad_norm"]
    (1, 2.0)
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        on_row: Callable[[dict[str, Any]], object],
        *,
        plan: Plan | None = None,
        every: int | None = None,
    ):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(f"LayerMonitor needs a torch optimizer, but got a {type(optimizer).__name__}.")
        if not callable(on_row):
            raise ConfigError(f"on_row must be a function, such as rows.append, but is a {type(on_row).__name__}.")
        self._every: int | None = checks.checked("every", every, checks.optional(checks.whole(1)))
        self._on_row = on_row
        self._levels = {} if plan is None or _holds_stand_ins(optimizer) else _planned_levels(plan, optimizer)
        self._updates = 0
        self._layers: dict[Layer, list[Tensor]] = {}
        self._measurement: Measurement | None = None
        # If torch.compile traced these hooks, their counter would make it recompile the step at every update.
        self._hooks = [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
        ]

    def remove(self) -> None:
        """Take the hooks off the optimizer."""
        for hook in self._hooks:
            hook.remove()

    def state_dict(self) -> dict[str, int]:
        return {"updates": self._updates}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._updates = state_dict["updates"]

    def _is_due(self, update: int) -> bool:
        next_power_of_ten = 10 ** len(str(update))
        interval = self._every or max(_SHORTEST_INTERVAL, next_power_of_ten // _INTERVALS_PER_POWER_OF_TEN)
        return bool(update % interval == 0)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        self._measurement = None
        if _holds_stand_ins(optimizer):
            return None
        if not self._is_due(self._updates + 1) or _is_capturing_cuda_graph():
            return None
        self._layers = self._find_layers(optimizer)
        measurement = self._measurement = Measurement(optimizer, list(self._layers.values()))
        positional = len(args) > 1  # the first argument is the optimizer
        closure = args[1] if positional else kwargs.get("closure")
        if not callable(closure):
            measurement.read_gradients()
            return None

        def measured_closure() -> Any:
            """Lightning, for one, makes the gradients in the closure."""
            loss = closure()
            measurement.read_gradients()
            return loss

        if positional:
            return (args[0], measured_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": measured_closure}

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if _holds_stand_ins(optimizer):
            return
        self._updates += 1
        measurement, self._measurement = self._measurement, None
        if measurement is None or _was_skipped(optimizer):
            return
        layers = list(map(_describe, self._layers, measurement.finish()))
        self._on_row({"update": self._updates, "layers": layers})

    def _find_layers(self, optimizer: torch.optim.Optimizer) -> dict[Layer, list[Tensor]]:
        """Each layer's parameters, from stem to head. This isn't cached, since groups can be added at any time."""
        found = defaultdict(list)
        for index, group in enumerate(optimizer.param_groups):
            whole_group = Layer(str(group.get("name", f"group_{index}")).removesuffix(".no_decay"))
            for parameter in group["params"]:
                found[self._levels.get(parameter, whole_group)].append(parameter)
        layers = list(found)
        if isinstance(optimizer, Optimizer):  # our groups begin with the head
            layers.reverse()
        return {layer: found[layer] for layer in sorted(layers, key=_depth)}


def _depth(layer: Layer) -> tuple[bool, bool, str, int]:
    """A sort key: each trunk's levels in order, then the head, then the layers without a level."""
    return layer.level is None, layer.name == "head", layer.trunk, layer.level or 0


def _planned_levels(plan: Plan, optimizer: torch.optim.Optimizer) -> dict[Tensor, Layer]:
    if not isinstance(plan, Plan):
        raise ConfigError(f"plan must come from hydra_optim.plan(cfg, model), but is a {type(plan).__name__}.")
    planned = {entry.name for entry in plan.entries}
    names: dict[Tensor, str] = {entry.parameter: entry.name for entry in plan.entries}
    for group in optimizer.param_groups:  # FSDP2 may have replaced the parameters that were planned
        for parameter, name in zip(group["params"], group.get("param_names", ()), strict=False):
            if name in planned:
                names.setdefault(parameter, name)
    if not any(parameter in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ConfigError("The plan has none of the optimizer's parameters. Plan the model that the optimizer trains.")

    levels = _levels_by_name(plan)
    trunks = {level.trunk for level in levels.values()} - {""}
    return {
        parameter: _layer_at(levels[name], name_trunk=len(trunks) > 1)
        for parameter, name in names.items()
        if name in levels
    }


def _levels_by_name(plan: Plan) -> dict[str, Level]:
    """The plan's levels. If it has none, those that layer decay would find, so that the blocks still show."""
    if planned := {entry.name: entry.level for entry in plan.entries if entry.level}:
        return planned
    frozen = {entry.named for entry in plan.entries if entry.frozen}
    try:
        numberings = number_trunks(plan.view, plan.tree.root, Convention(), frozen)
    except ConfigError:  # only an example could tell
        return {}
    found = combine(plan.tree, numberings, frozen) if numberings else {}
    return {parameter.name: level for parameter, level in found.items()}


def _layer_at(level: Level, name_trunk: bool) -> Layer:
    if not level.depth:
        return Layer("head", "", level.level)
    name = "stem" if level.level == 0 else f"level_{level.level}"
    return Layer(f"{level.trunk}.{name}" if name_trunk else name, level.trunk, level.level)


def _describe(layer: Layer, squares: Squares) -> dict[str, Any]:
    weight_norm = math.sqrt(squares.weights)
    update_ratio = math.sqrt(squares.update) / weight_norm if weight_norm else math.nan
    grad_norm = math.nan if squares.gradient is None else math.sqrt(squares.gradient)
    return {
        **vars(layer),
        "update_ratio": _for_json(update_ratio),
        "grad_norm": _for_json(grad_norm),
        "weight_norm": _for_json(weight_norm),
    }


def _for_json(number: float) -> float | None:
    return float(f"{number:.5g}") if math.isfinite(number) else None


def _holds_stand_ins(optimizer: torch.optim.Optimizer) -> bool:
    """Under DeepSpeed the groups hold flat partitions, which show no layers."""
    return bool(getattr(optimizer, "holds_stand_ins", False))


def _was_skipped(optimizer: torch.optim.Optimizer) -> bool:
    """Ours has `skipped`. A GradScaler sets `found_inf` on torch's fused optimizers, and doesn't step the others."""
    return bool(getattr(optimizer, "skipped", False) or getattr(optimizer, "found_inf", False))


def _is_capturing_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
