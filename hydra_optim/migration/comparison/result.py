"""What `compare` returns, and its table."""

from dataclasses import dataclass
from itertools import groupby

from tabulate import tabulate

from hydra_optim.errors import some
from hydra_optim.migration.comparison.differences import Difference, show
from hydra_optim.migration.comparison.suggestions import Suggestion

_MOST_ROWS = 3  # of one setting. Layer decay would otherwise give a row for each level.


@dataclass(repr=False)
class Comparison:
    """Print it, or ask for `same`, `differences` and `overrides`."""

    differences: list[Difference]
    suggestions: list[Suggestion]
    notes: list[str]
    parameter_count: int
    update_count: int

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def overrides(self) -> list[str]:
        """All suggested overrides, as `compose` takes them."""
        by_key = {word.partition("=")[0]: word for suggestion in self.suggestions for word in suggestion.overrides}
        return list(by_key.values())

    def __bool__(self) -> bool:
        """So that `assert compare(...)` can fail."""
        return self.same

    def __repr__(self) -> str:
        extent = f"{_count(self.parameter_count, 'parameter')} over {_count(self.update_count, 'update')}"
        if self.same:
            lines = [f"Same: the algorithm, its options, the learning rate and the weight decay of {extent}."]
        else:
            table = tabulate(self._rows(), ("setting", "old", "new", "parameters"), disable_numparse=True)
            lines = [f"Different, comparing {extent}:", "", table]
        if self.suggestions:
            lines += ["", "These overrides remove differences:", *(f"  {item}" for item in self.suggestions)]
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = []
        for setting, group in groupby(self.differences, key=lambda difference: difference.setting):
            differences = list(group)
            if len(differences) <= _MOST_ROWS:
                rows += [_row(difference, difference.parameters) for difference in differences]
                continue
            names = [name for difference in differences for name in difference.parameters]
            is_curve = differences[0].update is not None
            if is_curve:
                largest = max(differences, key=lambda row: abs(row.old - row.new))
                rows.append(_row(largest, names))
            else:
                olds, news = [row.old for row in differences], [row.new for row in differences]
                rows.append((setting, _span(olds), _span(news), some(names, 2)))
        return rows


def _row(difference: Difference, names: list[str]) -> tuple[str, str, str, str]:
    setting = difference.setting
    if difference.update is not None:
        setting += f", most at update {difference.update}"
    return setting, show(difference.old), show(difference.new), some(names, 2)


def _span(values: list[object]) -> str:
    shown = dict.fromkeys(map(show, values))
    numbers = [value for value in values if isinstance(value, float)]
    if len(shown) > 1 and len(numbers) == len(values):
        return f"{min(numbers):.4g} to {max(numbers):.4g}"
    return some(shown, 2)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
