"""timm's Muon, told by the grouping which parameters are hidden matrices, and batched over all groups.

It has a `step` of its own, so it runs as a wrapped optimizer.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from timm.optim import muon as timm_muon
from torch import Tensor

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.optimizers import layout, multi_tensor
from hydra_optim.optimizers.algorithms.adam import STATE_KEYS, run_adam
from hydra_optim.optimizers.groups import Group, names_in, parameters_in
from hydra_optim.torch_private import concatenate, foreach, split_like, step_without_global_hooks

# Groups that agree on these can have their matrices orthogonalised in one batch.
_MUON_KEYS = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps", "safety_factor", "scale_eps")


@dataclass
class _ActiveParameter:
    """A parameter that has a gradient."""

    param: Tensor
    group: Group
    state: dict[str, Any]
    is_experts: bool  # a stack of matrices, each of which is orthogonalised alone

    @property
    def matrix_shape(self) -> tuple[int, int]:
        shape = self.param.shape
        return (shape[-2], shape[-1]) if self.is_experts else (shape[0], shape[1:].numel())


class Muon(timm_muon.Muon):
    """timm goes by shape, which would orthogonalise embeddings and the head. This goes by `param_roles`.

    The state is timm's. Its rarer variants, such as AdaMuon, are left to its own step.
    """

    fallback = MappingProxyType({"use_fallback": True})  # the settings of parameters that Muon leaves to AdamW
    param_groups: list[Group]

    def add_param_group(self, param_group: Group) -> None:
        if "param_roles" not in param_group:
            _refuse_unknown_matrices(param_group, param_group["params"])
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        muon_batches, adamw_batches = defaultdict(list), defaultdict(list)
        left_to_timm = []
        for member in self._members():
            group, param = member.group, member.param
            kind = param.device, param.dtype
            uses_muon = member.state["use_muon"]
            if group["capturable"]:
                left_to_timm.append(member)
            elif uses_muon and group["algo"] == "muon" and group["conv_mode"] == "flatten":
                settings = str([group[key] for key in _MUON_KEYS])  # a string, since some may be lists
                muon_batches[kind, member.matrix_shape, settings].append(member)
            elif not uses_muon and not group["nesterov"] and not param.is_complex():
                adamw_batches[kind, tuple(group["betas"]), group["eps"]].append(member)
            else:
                left_to_timm.append(member)

        for members in muon_batches.values():
            for batch in _in_batches(members):
                _run_muon(batch)
        for members in adamw_batches.values():
            for batch in _in_batches(members):
                _run_adamw(batch)
        if left_to_timm:
            self._run_timms_step(left_to_timm)

    def _members(self) -> Iterator[_ActiveParameter]:
        restarted = []
        for group in self.param_groups:
            fallback_group = {**group, **self.fallback}
            roles = group.get("param_roles") or [None] * len(group["params"])
            for param, role in zip(group["params"], roles, strict=True):
                if param.grad is None:
                    continue
                if role is None:
                    _refuse_unknown_matrices(group, [param])
                is_matrix = role in ("hidden", "experts", None) and param.ndim > 1
                settings = group if is_matrix else fallback_group
                member = _ActiveParameter(param, settings, self.state[param], is_experts=role == "experts")
                is_as_expected = member.state.get("use_muon") == (is_matrix and not group.get("use_fallback"))
                if not is_as_expected and _choose_algorithm(member):
                    restarted.append(param)
                yield member
        if restarted:
            names = dict(zip(parameters_in(self.param_groups), names_in(self.param_groups), strict=True))
            warn(
                f"The loaded state divides the parameters between Muon and AdamW otherwise than the plan, which wins. "
                f"These start with fresh optimizer state: {some(names[param] for param in restarted)}."
            )

    def _run_timms_step(self, members: list[_ActiveParameter]) -> None:
        """Run timm's step on these parameters alone, by showing it groups that hold no others."""
        own_groups = self.param_groups
        experts = [member for member in members if member.is_experts and member.state["use_muon"]]
        with self._with_experts_last(experts) as stand_ins:
            partial_groups: dict[int, Group] = {}
            for member in members:
                if not (member.is_experts and member.state["use_muon"]):
                    partial = partial_groups.setdefault(id(member.group), {**member.group, "params": []})
                    partial["params"].append(member.param)
            self.param_groups = [*partial_groups.values(), *stand_ins]
            try:
                step_without_global_hooks(self, timm_muon.Muon.step)
            finally:
                self.param_groups = own_groups

    @contextmanager
    def _with_experts_last(self, members: list[_ActiveParameter]) -> Iterator[list[Group]]:
        """Groups of views in which the experts are the last dimension, over which timm can batch."""

        def permuted(state: dict[str, Any], order: tuple[int, ...]) -> dict[str, Any]:
            stacks = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim == 3}
            return {**state, **{key: value.permute(order) for key, value in stacks.items()}}

        groups = []
        for member in members:
            view = member.param.detach().permute(1, 2, 0)
            view.grad = member.param.grad.permute(1, 2, 0)  # type: ignore[union-attr]
            self.state[view] = permuted(member.state, (1, 2, 0))
            groups.append({**member.group, "params": [view], "conv_mode": "batched", "normalize_spatial": False})
        try:
            yield groups
        finally:
            for member, group in zip(members, groups, strict=True):
                member.state.update(permuted(self.state.pop(group["params"][0]), (2, 0, 1)))


class MuonWithAdamW(Muon):
    """Here `nesterov` is Muon's alone. In timm it also turns the fallback into NAdamW."""

    fallback = MappingProxyType({"use_fallback": True, "nesterov": False})


def _refuse_unknown_matrices(group: Group, without_roles: list[Tensor]) -> None:
    if "use_fallback" not in group and any(param.ndim > 1 for param in without_roles):
        raise ConfigError(
            "optimizer=muon must know embeddings and the head from hidden matrices. Give it groups from a grouping, "
            "as build does; or give your group the key use_fallback: True for AdamW, and False for Muon."
        )


def _choose_algorithm(member: _ActiveParameter) -> bool:
    """Note in the state whether Muon or AdamW updates this parameter. Returns whether it had the other one's state."""
    state, use_muon = member.state, _suits_muon(member)
    has_other_state = state.get("use_muon", use_muon) != use_muon
    if has_other_state:
        state.clear()
    state["use_muon"] = use_muon
    return has_other_state


def _suits_muon(member: _ActiveParameter) -> bool:
    if member.group.get("use_fallback"):
        return False
    if "use_muon" in member.group:
        return bool(member.group["use_muon"])
    shape = member.matrix_shape if member.is_experts else member.param.shape
    return bool(timm_muon._is_suitable_for_muon(torch.empty(shape, device="meta")))


def _in_batches(members: list[_ActiveParameter]) -> list[list[_ActiveParameter]]:
    if layout.one_at_a_time(members[0].param.device):
        return [[member] for member in members]
    batches = multi_tensor.batches([member.param for member in members])
    return [[members[index] for index in indices] for indices in batches]


def _state(members: list[_ActiveParameter], key: str) -> list[Tensor]:
    """Each parameter's state under `key`, which starts as zeros."""
    for member in members:
        if key not in member.state:
            member.state[key] = torch.zeros_like(member.param)
    return [member.state[key] for member in members]


def _shards(tensors: Any) -> list[Tensor]:
    return [layout.local(tensor) for tensor in tensors]


def _decay(members: list[_ActiveParameter], learning_rates: list[float]) -> None:
    factors = [1 - lr * member.group["weight_decay"] for member, lr in zip(members, learning_rates, strict=True)]
    if any(factor != 1 for factor in factors):
        foreach.mul_(_shards(member.param for member in members), factors)


def _run_muon(members: list[_ActiveParameter]) -> None:
    """Update matrices of one shape."""
    group, shape = members[0].group, members[0].matrix_shape
    params = [member.param for member in members]
    grads: list[Any] = [param.grad for param in params]
    momenta = _state(members, "momentum_buffer")
    foreach.lerp_(_shards(momenta), _shards(grads), 1 - group["momentum"])
    if any(map(layout.is_sharded, params)):
        shards: list[Any] = momenta
        if group["nesterov"]:
            shards = [grad.lerp(momentum, group["momentum"]) for grad, momentum in zip(grads, momenta, strict=True)]
        # Orthogonalising needs whole matrices.
        updates = [shard.full_tensor() if layout.is_sharded(shard) else shard for shard in shards]
    elif group["nesterov"]:
        updates = list(foreach.lerp(grads, momenta, group["momentum"]))
    else:
        updates = momenta

    orthogonal = timm_muon.zeropower_via_newtonschulz(
        concatenate(updates).view(-1, *shape).squeeze(0),
        group["ns_steps"],
        timm_muon.resolve_ns_coefficients(group["ns_coefficients"], timm_muon._COEFFICIENTS),
        eps=group["eps"],
        safety_factor=group["safety_factor"],
        scale_eps=group["scale_eps"],
    )
    vector = orthogonal.to(params[0].dtype, memory_format=torch.contiguous_format).reshape(-1)
    directions = _shards(map(layout.placed_like, split_like(vector, updates), params))

    learning_rates = [member.group["lr"] for member in members]
    _decay(members, learning_rates)
    adjustments = [member.group["adjust_lr_fn"] for member in members]
    scales = [timm_muon.get_lr_scale(shape, adjustment) if adjustment else 1.0 for adjustment in adjustments]
    foreach.mul_(directions, [lr * scale for lr, scale in zip(learning_rates, scales, strict=True)])
    foreach.sub_(_shards(params), directions)


def _run_adamw(members: list[_ActiveParameter]) -> None:
    """torch's AdamW takes one learning rate a call. So it gives the directions, and each gets its own rate here."""
    for member in members:
        if "step" not in member.state:
            member.state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
    state = {key: _shards(_state(members, key)) for key in STATE_KEYS}
    foreach.add_(state["step"], 1)
    weights, grads = _shards(member.param for member in members), _shards(member.param.grad for member in members)
    directions = list(foreach.mul(weights, [member.group["weight_decay"] for member in members]))
    run_adam(directions, grads, state, members[0].group, lr=-1.0)
    foreach.mul_(directions, [member.group["lr"] * member.group["fallback_lr_scale"] for member in members])
    foreach.sub_(weights, directions)
