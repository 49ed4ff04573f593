"""timm's Muon, told by the grouping which parameters are hidden matrices, and batched over all groups.

It has a `step` of its own, so it runs as a wrapped optimizer. Ranks that hold copies or shards of the same matrices
divide the orthogonalising among them.
"""

import math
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
from hydra_optim.optimizers.exchange import Exchange, RankAxis, axes_of, rounds
from hydra_optim.optimizers.groups import Group, names_in, parameters_in
from hydra_optim.optimizers.replicas import SharesWork, checksums
from hydra_optim.torch_private import concatenate, foreach, split_like, step_without_global_hooks

# Groups that agree on these can have their matrices orthogonalised in one batch.
_MUON_KEYS = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps", "safety_factor", "scale_eps")
_ORTHOGONAL_DTYPE = torch.bfloat16  # timm orthogonalises in it, so nothing is lost when matrices travel in it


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

    @property
    def shape_to_assemble(self) -> torch.Size:
        """Its whole shape, but with only this rank's experts: a rank that holds whole ones needs no others."""
        shape = self.param.shape
        return torch.Size([len(layout.local(self.param)), *shape[1:]]) if self.is_experts else shape

    @property
    def cost(self) -> int:
        """In proportion to the multiplications that orthogonalising takes: two of its three products are long."""
        short, long = sorted(self.matrix_shape)
        count = self.shape_to_assemble[0] if self.is_experts else 1
        return count * short * short * (2 * long + short)


class Muon(timm_muon.Muon, SharesWork):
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
                muon_batches[kind, settings].append(member)
            elif not uses_muon and not group["nesterov"] and not param.is_complex():
                adamw_batches[kind, tuple(group["betas"]), group["eps"]].append(member)
            else:
                left_to_timm.append(member)

        copies = self._ranks_with_copies(muon_batches)
        for members in muon_batches.values():
            for axes, alike in _by_ranks(members, copies).items():
                _run_muon(alike, axes)
        for members in adamw_batches.values():
            for batch in _in_batches(members):
                _run_adamw(batch)
        if left_to_timm:
            self._run_timms_step(left_to_timm)

    def _ranks_with_copies(self, muon_batches: dict[Any, list[_ActiveParameter]]) -> tuple[RankAxis, ...]:
        """DDP's ranks, if they are about to orthogonalise the very same matrices."""
        if self.replicas is None or not self.replicas.are_stepping:
            return ()
        contents = []
        for (_, settings), members in muon_batches.items():
            copied = [member for member in members if not layout.is_sharded(member.param)]
            inputs = [*_shards(member.param.grad for member in copied), *_state(copied, "momentum_buffer")]
            contents.append((settings, [member.param.shape for member in copied], checksums(inputs)))
        return (RankAxis(self.replicas.group, self.replicas.device),) if self.replicas.agree_on(contents) else ()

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


def _by_ranks(
    members: list[_ActiveParameter], copies: tuple[RankAxis, ...]
) -> dict[tuple[RankAxis, ...], list[_ActiveParameter]]:
    """The members, by the ranks among which their work is divided. `copies` are those of a plain tensor."""
    found = defaultdict(list)
    for member in members:
        sharding = layout.sharding_of(member.param)
        axes = axes_of(sharding) if sharding else copies
        found[tuple(axis for axis in axes if not (member.is_experts and axis.dim == 0))].append(member)
    return found


def _run_muon(members: list[_ActiveParameter], axes: tuple[RankAxis, ...]) -> None:
    """Update matrices that have the same settings."""
    if not axes:
        for batch in _in_batches(sorted(members, key=lambda member: member.matrix_shape)):
            _advance_momenta(batch)
            _descend(batch, _orthogonalise(batch, _updates(batch)))
        return
    ranks = math.prod(axis.size for axis in axes)
    for indices in rounds([member.param.numel() for member in members], ranks):
        _run_round([members[index] for index in indices], axes)


def _run_round(members: list[_ActiveParameter], axes: tuple[RankAxis, ...]) -> None:
    def some_of(indices: list[int]) -> list[_ActiveParameter]:
        return [members[index] for index in indices]

    _advance_momenta(members)
    exchange = Exchange(
        axes,
        shapes=[member.shape_to_assemble for member in members],
        costs=[member.cost for member in members],
        dtype=_ORTHOGONAL_DTYPE,
        shards_of=lambda indices: _updates(some_of(indices)),
        work=lambda indices, updates: _orthogonalise(some_of(indices), updates),
    )
    _descend(members, exchange.run())


def _advance_momenta(members: list[_ActiveParameter]) -> None:
    momenta, grads = _shards(_state(members, "momentum_buffer")), _shards(member.param.grad for member in members)
    foreach.lerp_(momenta, grads, 1 - members[0].group["momentum"])


def _updates(members: list[_ActiveParameter]) -> list[Tensor]:
    """This rank's part of what is to be orthogonalised."""
    group, momenta = members[0].group, _shards(_state(members, "momentum_buffer"))
    if not group["nesterov"]:
        return momenta
    return list(foreach.lerp(_shards(member.param.grad for member in members), momenta, group["momentum"]))


def _orthogonalise(members: list[_ActiveParameter], updates: list[Tensor]) -> list[Tensor]:
    """On an accelerator, matrices of one shape are one batch."""
    group, indices_by_batch = members[0].group, defaultdict(list)
    for index, (member, update) in enumerate(zip(members, updates, strict=True)):
        if update.numel():  # a rank may have none of the experts
            indices_by_batch[index if layout.one_at_a_time(update.device) else member.matrix_shape].append(index)

    results = list(updates)
    for indices in indices_by_batch.values():
        batch = multi_tensor.pick(updates, indices)
        orthogonal = timm_muon.zeropower_via_newtonschulz(
            concatenate(batch).view(-1, *members[indices[0]].matrix_shape).squeeze(0),
            group["ns_steps"],
            timm_muon.resolve_ns_coefficients(group["ns_coefficients"], timm_muon._COEFFICIENTS),
            eps=group["eps"],
            safety_factor=group["safety_factor"],
            dtype=_ORTHOGONAL_DTYPE,
            scale_eps=group["scale_eps"],
        )
        for index, result in zip(indices, split_like(orthogonal.reshape(-1), batch), strict=True):
            results[index] = result
    return results


def _descend(members: list[_ActiveParameter], directions: list[Tensor]) -> None:
    """`directions` are this rank's parts, in any dtype and on any device."""
    _decay(members, [member.group["lr"] for member in members])
    weights = _shards(member.param for member in members)
    for indices in multi_tensor.batches(weights):
        batch = multi_tensor.pick(weights, indices)
        steps = split_like(concatenate(multi_tensor.pick(directions, indices)).to(batch[0]), batch)
        foreach.mul_(steps, [_step_size(members[index]) for index in indices])
        foreach.sub_(batch, steps)


def _step_size(member: _ActiveParameter) -> float:
    adjustment = member.group["adjust_lr_fn"]
    return member.group["lr"] * (timm_muon.get_lr_scale(member.matrix_shape, adjustment) if adjustment else 1.0)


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
