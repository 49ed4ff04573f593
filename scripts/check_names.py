"""Part of `make lint`: every file is named for a noun, and a class's name means one thing."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

NOUNS_IN_ING = {"grouping", "halving", "lightning", "ranking", "scaling", "setting", "timing", "tuning"}


def find_problems(package: Path) -> Iterator[str]:
    files_by_class = defaultdict(list)
    for path in sorted(package.rglob("*.py")):
        words = path.stem.split("_")
        if any(word.endswith("ing") and word not in NOUNS_IN_ING for word in words):
            yield f"{path} is named for an action. Name it for the thing that it defines."
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files_by_class[node.name].append(str(path))
    for name, paths in files_by_class.items():
        if len(paths) > 1:
            yield f"{name} is a class in {' and in '.join(paths)}. Give each its own name."


if __name__ == "__main__":
    sys.exit("\n".join(find_problems(Path("hydra_optim"))) or None)
