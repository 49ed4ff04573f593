"""Who saves and restores the state of training. For an app's own loop it is `Kept`; a framework brings its own.

The run decides when to save, and writes last.pt and best.pt: what was run, its progress, and the checkpointer's
entries. So resuming, halving and pruning work alike for every checkpointer. A loop drives a run like this:

    done = session.start(checkpointer, epochs=10)   # calls `restore` if there is a checkpoint
    ...
    decision = session.report(done, metrics)
    if decision.save:
        session.save(decision)                      # calls `save`; a framework may write first, and call this after
    if decision.stop:
        ...
"""

from pathlib import Path
from typing import Any, Protocol

# The entry in which a framework names the file or folder that it wrote. Each save needs a new name. The run deletes
# those that neither last.pt nor best.pt names.
WRITTEN = "run.written"


class Checkpointer(Protocol):
    """Every rank calls these. `folder` is for checkpoints that are files of their own, and may not exist yet."""

    def save(self, folder: Path) -> dict[str, Any]:
        """The entries for last.pt: the states themselves, or `WRITTEN`."""

    def restore(self, checkpoint: dict[str, Any], folder: Path) -> None:
        """Go on from `checkpoint`, which has the entries that `save` gave."""
