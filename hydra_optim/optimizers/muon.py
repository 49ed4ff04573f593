"""timm's Muon, told by the grouping which tensors are hidden matrices."""

from types import MappingProxyType
from typing import Any

from timm.optim.muon import Muon as TimmMuon

from hydra_optim.errors import ConfigError, warn


class Muon(TimmMuon):
    """timm goes by shape, which would orthogonalise embeddings and the head. This goes by `param_roles`."""

    fallback = MappingProxyType({"use_fallback": True})
    param_groups: list[dict[str, Any]]

    def __init__(self, params: list[dict[str, Any]], **keys: Any):
        if any(map(_is_undecided, params)):
            raise ConfigError(
                "optimizer=muon must know embeddings and the head from hidden matrices. Give it groups from a "
                "grouping, as build does; or mark each group with use_fallback, true for AdamW."
            )
        super().__init__(params, **keys)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if _is_undecided(param_group):
            warn("Muon takes this group's matrices for hidden ones. For AdamW, give it use_fallback=True.")
        super().add_param_group(param_group)

    def step(self, closure: None = None) -> None:
        groups = self.param_groups
        self.param_groups = [view for group in groups for view in self._split(group)]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _split(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        params = group["params"]
        roles = group.get("param_roles") or ["hidden"] * len(params)
        hidden = [role == "hidden" and p.ndim > 1 for p, role in zip(params, roles, strict=True)]
        matrices = [p for p, is_hidden in zip(params, hidden, strict=True) if is_hidden]
        rest = [p for p, is_hidden in zip(params, hidden, strict=True) if not is_hidden]
        return [{**group, "params": matrices}, {**group, **self.fallback, "params": rest}]


class MuonWithAdamW(Muon):
    """Here `nesterov` is Muon's alone. In timm it also turns the fallback into NAdamW."""

    fallback = MappingProxyType({"use_fallback": True, "nesterov": False})


def _is_undecided(group: dict[str, Any]) -> bool:
    return not {"param_roles", "use_fallback"} & group.keys() and any(p.ndim > 1 for p in group["params"])
