"""The plan: each parameter's settings with their reasons, merged into as few groups as possible."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from hydra_optim.config.option import keys_of
from hydra_optim.errors import ConfigError
from hydra_optim.grouping import display
from hydra_optim.grouping.keys import PerGroupKeys
from hydra_optim.grouping.levels import Level
from hydra_optim.grouping.patterns import Selector, nearest
from hydra_optim.schedules.timing import TimedGroup, Timing
from hydra_optim.structure.tree import NamedParameter, Tree
from hydra_optim.structure.view import ModelView

_VERSION = 1  # of the format of `plan.json`


@dataclass(frozen=True)
class Place:
    """Where in the model a parameter is."""

    name: str = "all"  # such as `head` or `level_3`, which names its group
    depth: int = 0  # groups are listed from the head (0) down
    level: Level | None = None


@dataclass(frozen=True, eq=False, slots=True)
class PlanEntry:
    """One parameter's settings."""

    named: NamedParameter
    lr: float
    weight_decay: float
    place: Place
    role: str
    frozen: str | None = None  # why it is frozen, or None if it trains
    exempt: bool = False  # from weight decay, and so from a penalty
    rules: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    group_settings: dict[str, Any] = field(default_factory=dict)  # of `PerGroupKeys`, and from `unfreeze_every`
    reasons: tuple[str, ...] = ()
    ignores_level: bool = False  # a rule gives its learning rate, and its level decides nothing else

    @property
    def name(self) -> str:
        return self.named.name

    @property
    def parameter(self) -> nn.Parameter:
        return self.named.value

    @property
    def level(self) -> Level | None:
        return self.place.level

    @property
    def uses_level(self) -> bool:
        return not self.frozen and not self.ignores_level

    @property
    def timing(self) -> Timing:
        names = self.group_settings.keys() & {timing_field.name for timing_field in fields(Timing)}
        return Timing(**{name: self.group_settings[name] for name in names})


@dataclass
class PlanCheck:
    """Whether the levels have been checked against the model's data flow. This alone changes after planning."""

    status: Literal["checked", "pending", "contradicted", "unchecked", "not needed"] = "not needed"
    detail: str = "the grouping has no levels"

    def watch_first_pass(self, model: nn.Module) -> None:
        """Let the model's first forward pass make the check, if it is still open."""

    def guard_updates(self, optimizer: Optimizer) -> None:
        """Finish the check before `optimizer` updates, if the first pass couldn't."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What `build` does with a model: print it, ask it to `explain` a parameter, or take it `to_dict`."""

    view: ModelView
    entries: list[PlanEntry]
    groups: dict[str, list[PlanEntry]]  # the entries that train, by the name of their parameter group
    lr: float
    weight_decay: float
    check: PlanCheck = field(default_factory=PlanCheck)
    notes: list[str] = field(default_factory=list)  # lines to show under the table
    freeze_norm_stats: bool = False
    uses_muon: bool = False

    @property
    def tree(self) -> Tree:
        return self.view.tree

    def with_note(self, note: str) -> "Plan":
        return replace(self, notes=[*self.notes, note])

    @property
    def has_stages(self) -> bool:
        """Whether any parameter group starts late, stops early or has a warm-up of its own."""
        return any(entries[0].timing != Timing() for entries in self.groups.values())

    def timed_groups(self) -> list[TimedGroup]:
        """When each parameter group trains, for the scheduler. It is empty if the plan has no stages."""
        if not self.has_stages:
            return []
        timed = []
        for entries in self.groups.values():
            first, parameters = entries[0], [entry.parameter for entry in entries]
            rule = first.rules[0] if len(first.rules) == 1 else "*"
            timed.append(TimedGroup(first.timing, parameters, first.name, rule))
        return timed

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON's types. This is the content of `plan.json`."""
        group_of = {entry: name for name, entries in self.groups.items() for entry in entries}
        return {
            "version": _VERSION,
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "freeze_norm_stats": self.freeze_norm_stats,
            "check": {"status": self.check.status, "detail": self.check.detail},
            "notes": list(self.notes),
            "groups": [self._describe_group(name, entries) for name, entries in self.groups.items()],
            "tensors": {entry.name: self._describe(entry, group_of.get(entry)) for entry in self.entries},
        }

    def find(self, pattern: str) -> list[str]:
        """The parameters that `pattern` selects; failing that, those whose name contains it."""
        select = Selector(self.tree).silent()
        found = select.locations("explain", pattern) or select.containing("explain", pattern)
        if not found:
            names = (location.name for location in self.tree.locations)
            raise ConfigError(f"{pattern} matches no parameter. {nearest(pattern, names)}")
        return list(dict.fromkeys(location.parameter.name for location in found))

    def explain(self, pattern: str) -> str:
        """The values of the parameters that a name or a pattern selects, and the reason for each value."""
        described = self.to_dict()["tensors"]
        return display.PrintedText("\n".join(display.reasons(name, described[name]) for name in self.find(pattern)))

    def __repr__(self) -> str:
        return display.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return display.as_html(self.to_dict())

    def _is_for_muon(self, entry: PlanEntry) -> bool:
        is_matrix = entry.role in ("hidden", "experts")
        return self.uses_muon and is_matrix and not entry.frozen and not entry.options.get("use_fallback")

    def _describe_group(self, name: str, entries: list[PlanEntry]) -> dict[str, Any]:
        return {
            "name": name,
            "levels": sorted({entry.level.level for entry in entries if entry.level}),
            "tensors": len(entries),
            "parameters": sum(entry.parameter.numel() for entry in entries),
            "muon": sum(map(self._is_for_muon, entries)) if self.uses_muon else None,
            "lr": entries[0].lr,
            "weight_decay": entries[0].weight_decay,
            "options": dict(entries[0].options),
            **dict.fromkeys(keys_of(PerGroupKeys)),
            **entries[0].group_settings,
        }

    def _describe(self, entry: PlanEntry, group: str | None) -> dict[str, Any]:
        described = {
            "group": group,
            "frozen": bool(entry.frozen),
            "shape": list(entry.parameter.shape),
            "level": None,
            "top_level": None,
            "trunk": "",
            "role": entry.role,
            "muon": self._is_for_muon(entry) if self.uses_muon else None,
            "lr": entry.lr,
            "weight_decay": entry.weight_decay,
            "tied_to": [location.name for location in entry.named.locations[1:]],
            "reasons": list(entry.reasons),
        }
        if entry.level:
            described.update(level=entry.level.level, top_level=entry.level.top, trunk=entry.level.trunk)
        if entry.frozen:
            described.update(lr=None, weight_decay=None, reasons=[f"frozen: {entry.frozen}"])
        return described


def merge_into_groups(entries: list[PlanEntry]) -> dict[str, list[PlanEntry]]:
    """Groups by name. The head's decayed group is the first, because other trainers log group 0."""
    alike = defaultdict(list)
    for entry in entries:
        if not entry.frozen:
            settings = entry.lr, entry.weight_decay, repr(entry.options), repr(entry.group_settings)
            alike[settings].append(entry)

    def position(members: list[PlanEntry]) -> tuple[Any, ...]:
        """From the head down. At one depth: decayed groups first, then the output layer's, then the largest."""
        depth = min(entry.place.depth for entry in members)
        has_output_layer = any(entry.role == "head" for entry in members)
        decayed = sum(not entry.exempt for entry in members)
        return depth, not members[0].weight_decay, not has_output_layer, -decayed

    groups: dict[str, list[PlanEntry]] = {}
    seen: Counter[str] = Counter()
    for members in sorted(alike.values(), key=position):
        name = _group_name(members)
        seen[name] += 1
        groups[unused_name(name, groups, first_suffix=max(2, seen[name]))] = members
    return groups


def unused_name(name: str, taken: Container[str], first_suffix: int) -> str:
    """`name`, or else one such as `name_2`. A rule or a user's group may itself have a name of that form."""
    suffixed = (f"{name}_{number}" for number in itertools.count(first_suffix))
    return next(candidate for candidate in itertools.chain([name], suffixed) if candidate not in taken)


def _group_name(members: list[PlanEntry]) -> str:
    """Such as `level_3`, `stem..level_2.no_decay` or `head+fast`, where `fast` is a rule that all members have."""
    deepest_first = sorted(members, key=lambda entry: -entry.place.depth)
    places = "..".join(dict.fromkeys([deepest_first[0].place.name, deepest_first[-1].place.name]))
    rules = [rule for rule in members[0].rules if all(rule in entry.rules for entry in members)]
    name = "+".join(dict.fromkeys([places, *rules]))
    return f"{name}.no_decay" if all(entry.exempt for entry in members) else name
