"""What a grouping hands to an optimizer."""

from collections.abc import Mapping
from typing import Any


class ParameterGroup(dict[str, Any]):
    """A parameter group as torch takes it. The field `rule_options` has those of its keys that rules set.

    torch keeps any key in a group and ignores those that it doesn't know, so our optimizers check these.
    """

    def __init__(self, keys: Mapping[str, Any], rule_options: Mapping[str, Any]):
        super().__init__({**keys, **rule_options})
        self.rule_options = dict(rule_options)


def rule_options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that rules set in `group`. A plain dict has none: it is the user's own, and isn't checked."""
    return group.rule_options if isinstance(group, ParameterGroup) else {}
