"""Users' patterns, and what happens when one matches nothing."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.structure.tree import NamedTensor, Part, Tree, Use


def matcher(pattern: str, key: str) -> Callable[[str], object]:
    """A test of tensor names: a glob over the whole name or a module's path, or `re:` and a regex."""
    if not pattern.startswith("re:"):
        return re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}").match
    try:
        return re.compile(pattern[3:]).search
    except re.error as error:
        raise ConfigError(f"{key}={pattern} is not a regular expression: {error}.") from None


def nearest(pattern: str, names: Iterable[str]) -> str:
    """A sentence with the names, or modules' paths, that `pattern` may have meant."""
    names = list(names)
    word = pattern.removeprefix("re:").strip("^$*.").lower()
    paths = dict.fromkeys(name[:end] for name in names for end in _ends(name))
    near = [path for path in paths if word and word in path.lower()][:3]
    near = near or get_close_matches(word, list(paths)[:5000], n=3, cutoff=0.5)
    if near:
        return f"The nearest names are {some(near)}."
    return f"Names begin with {some(dict.fromkeys(name.split('.')[0] for name in names), 8)}."


def _ends(name: str) -> list[int]:
    return [*(at for at, letter in enumerate(name) if letter == "."), len(name)]


class Selector:
    """Finds what patterns select in one model."""

    def __init__(self, tree: Tree, strict: bool, silent: bool = False):
        self.tree, self._strict, self._silent = tree, strict, silent

    def silent(self) -> "Selector":
        return Selector(self.tree, self._strict, silent=True)

    def complain(self, problem: str) -> None:
        if self._silent:
            return
        if self._strict:
            raise ConfigError(f"{problem} If that is meant, set grouping.strict=false.")
        warn(problem)

    def uses(self, key: str, pattern: str, test: Callable[[str], object] | None = None) -> list[Use]:
        test = test or matcher(pattern, key)
        found = [use for use in self.tree.uses if test(use.name)]
        if not found:
            names = (use.name for use in self.tree.uses)
            self.complain(f"{key}={pattern} matches no tensor. {nearest(pattern, names)}")
        return found

    def tensors(self, key: str, patterns: Iterable[str]) -> set[NamedTensor]:
        """A tied tensor is selected by any of its names."""
        return {use.tensor for pattern in patterns for use in self.uses(key, pattern)}

    def parts(self, key: str, pattern: str) -> list[Part]:
        """The outermost modules that `pattern` selects whole."""
        chosen = set(self.uses(key, pattern))

        def outermost(part: Part) -> list[Part]:
            if chosen.issuperset(self.tree.under(part)):
                return [part]
            return [found for child in part.children for found in outermost(child)]

        return outermost(self.tree.root)
