"""The plan: each tensor's settings with their reasons, merged into as few groups as possible."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from hydra_optim.config.schema import keys_of
from hydra_optim.errors import ConfigError
from hydra_optim.grouping import display
from hydra_optim.grouping.depth import Level
from hydra_optim.grouping.options import PerGroupKeys
from hydra_optim.grouping.patterns import matcher, nearest
from hydra_optim.grouping.timing import Timing
from hydra_optim.structure.tree import NamedTensor, Tree

_VERSION = 1


@dataclass(eq=False, slots=True)
class Entry:
    tensor: NamedTensor
    lr: float
    weight_decay: float
    place: str
    order: int
    level: Level | None
    role: str
    frozen: str | None = None  # the reason
    exempt: bool = False  # from weight decay, and so from a penalty
    rules: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    group_settings: dict[str, Any] = field(default_factory=dict)  # of `PerGroupKeys`, and from `unfreeze_every`
    reasons: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def parameter(self) -> nn.Parameter:
        return self.tensor.parameter

    @property
    def timing(self) -> Timing:
        names = self.group_settings.keys() & {timing_field.name for timing_field in fields(Timing)}
        return Timing(**{name: self.group_settings[name] for name in names})


@dataclass(eq=False, repr=False)
class Plan:
    """What `build` does with a model: print it, ask it to `explain` a tensor, or take it `to_dict`."""

    tree: Tree
    entries: list[Entry]
    groups: dict[str, list[Entry]]  # the entries that train, by the name of their parameter group
    lr: float
    weight_decay: float
    users_own: bool = False  # the groups come from a user's own `_target_`
    uses_muon: bool = False
    notes: list[str] = field(default_factory=list)  # lines to show under the table
    freeze_norm_stats: bool = False

    @property
    def has_stages(self) -> bool:
        """Whether any parameter group starts late, stops early or has a warm-up of its own."""
        return any(entries[0].timing != Timing() for entries in self.groups.values())

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON's types. This is the content of `plan.json`."""
        group_of = {entry: name for name, entries in self.groups.items() for entry in entries}
        return {
            "version": _VERSION,
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "freeze_norm_stats": self.freeze_norm_stats,
            "notes": list(self.notes),
            "groups": [_describe_group(name, entries) for name, entries in self.groups.items()],
            "tensors": {entry.tensor.name: _describe(entry, group_of.get(entry)) for entry in self.entries},
        }

    def find(self, pattern: str) -> list[str]:
        """The tensors that `pattern` selects; failing that, those whose name contains it."""
        uses, test = self.tree.uses, matcher(pattern, "explain")
        found = [use for use in uses if test(use.name)] or [use for use in uses if pattern in use.name]
        if not found:
            raise ConfigError(f"{pattern} matches no tensor. {nearest(pattern, (use.name for use in uses))}")
        return list(dict.fromkeys(use.tensor.name for use in found))

    def explain(self, pattern: str) -> str:
        """The values of the tensors that a name or a pattern selects, and the reason for each value."""
        tensors = self.to_dict()["tensors"]
        return display.Text("\n".join(display.reasons(name, tensors[name]) for name in self.find(pattern)))

    def __repr__(self) -> str:
        return display.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return display.as_html(self.to_dict())


def merge_into_groups(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Groups by name. The head's decayed group is the first, because other trainers log group 0."""
    alike = defaultdict(list)
    for entry in entries:
        if not entry.frozen:
            alike[entry.lr, entry.weight_decay, repr(entry.options), repr(entry.group_settings)].append(entry)

    def position(members: list[Entry]) -> tuple[Any, ...]:
        order, first = min(entry.order for entry in members), members[0]
        head = any(entry.role == "head" for entry in members)
        return order, not first.weight_decay, not head, -sum(not entry.exempt for entry in members)

    groups = {}
    seen: Counter[str] = Counter()
    for members in sorted(alike.values(), key=position):
        name = _name(members)
        seen[name] += 1
        groups[name if seen[name] == 1 else f"{name}_{seen[name]}"] = members
    return groups


def _name(members: list[Entry]) -> str:
    ranked = sorted(members, key=lambda entry: -entry.order)
    places = list(dict.fromkeys([ranked[0].place, ranked[-1].place]))
    rules = [rule for rule in members[0].rules if all(rule in entry.rules for entry in members)]
    name = "+".join(dict.fromkeys(["..".join(places), *rules]))
    return f"{name}.no_decay" if all(entry.exempt for entry in members) else name


def _describe_group(name: str, entries: list[Entry]) -> dict[str, Any]:
    return {
        "name": name,
        "levels": sorted({entry.level.level for entry in entries if entry.level}),
        "tensors": len(entries),
        "parameters": sum(entry.tensor.parameter.numel() for entry in entries),
        "lr": entries[0].lr,
        "weight_decay": entries[0].weight_decay,
        "options": dict(entries[0].options),
        **dict.fromkeys(keys_of(PerGroupKeys)),
        **entries[0].group_settings,
    }


def _describe(entry: Entry, group: str | None) -> dict[str, Any]:
    tensor, level = entry.tensor, entry.level
    return {
        "group": group,
        "frozen": bool(entry.frozen),
        "shape": list(tensor.parameter.shape),
        "level": level.level if level else None,
        "top_level": level.top if level else None,
        "trunk": level.trunk if level else "",
        "role": entry.role,
        "lr": None if entry.frozen else entry.lr,
        "weight_decay": None if entry.frozen else entry.weight_decay,
        "tied_to": [use.name for use in tensor.uses[1:]],
        "reasons": [f"frozen: {entry.frozen}"] if entry.frozen else list(entry.reasons),
    }
