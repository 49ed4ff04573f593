"""Every warning in the source, with its reason to be no error: if nobody reads it, the result is still right.

A warning is listed by its file's name and some words of its message. Where a variable holds the message, the
function's name stands for them.
"""

import ast

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.quick

REASONS = {
    # The config is followed to the letter, though it is unusual.
    ("batch_scaling", "The config's learning rates are meant"): "optimizer.lr is used as given. Scaling is a choice.",
    ("optimizer", "A penalty comes on top"): "Both were asked for, and both are applied.",
    ("timeline", "check_nears_peak"): "The curve is the config's. One that stays far from its peak is an error.",
    ("timeline", "but the run ends at update"): "A short trial of a long config doesn't reach the milestone.",
    ("timing", "stop="): "A short trial of a long config doesn't reach the stop.",
    ("pace", "schedule=plateau has had no metric"): "The run is too short for a drop. A longer one is an error.",
    # The user has turned an error off.
    ("level_check", "_object"): "Only with grouping.verify=warn.",
    ("patterns", "complain"): "Only with grouping.strict=false.",
    ("images", "Skipping"): "Only where the config asks to skip images that can't be read.",
    # Resuming or adopting with another config. The new one wins, and the rest of the state is kept.
    ("session", "_restore"): "The changed keys, which --resume has allowed, and their effects.",
    ("optimizer", "The optimizer differs from the checkpoint's"): "State that would be lost is an error.",
    ("optimizer", "The optimizer differs from the old one"): "Only one side trains these parameters.",
    ("scheduler", "load_state_dict"): "The curve is the config's, from the same point of the run.",
    ("scheduler", "The run has done"): "The schedule has moved to the same share of the run.",
    ("muon", "The loaded state divides"): "Neither algorithm can use the other's state.",
    ("kept", "The checkpoint has no values"): "They are new, or 39c92b5 didn't store them, so there are no others.",
    # Something went wrong outside the run, and all that can be saved is.
    ("claim", "so the run goes on from"): "The newest whole checkpoint is used, and the damaged one is kept.",
    ("session", "so the best is counted from here on"): "The result then agrees with the best.pt that is written.",
    ("session", "_repair_checkpoints"): "Both files are kept. Where one would be lost, it is an error.",
    ("folder", "write_result"): "Both files are kept.",
    ("session", "Stopped at update"): "The command fails too, and repeating it goes on.",
    ("search", "A worker was killed"): "Its trial is recorded, and the others go on.",
    ("choice", "The optimizer uses torch's kernels"): "They give the same result, more slowly.",
    ("run", "Unless that comes later"): "The metric may yet come. If not, the run fails and keeps its checkpoint.",
    # The trainer leaves out what has no use.
    ("images", "has no images"): "An empty folder has no samples to lose.",
    ("images", "are left out, as Pillow"): "They are no images. Images in other formats are an error.",
    ("images", "belong to no class"): "They have no label to train on.",
    ("weights", "Not used from model.checkpoint"): "The old head, or a decoder. Tensors of the trunk are an error.",
    ("jobs", "updates were skipped"): "Skipping is right, and result.json counts them. A streak has diverged.",
    ("jobs", "The head is shown with"): "Only when explaining, which trains nothing.",
    ("importer", "import_config"): "The project's own defaults, and what it ignores too. The rest is an error.",
    # These only pass the others on.
    ("errors", "warn"): "It gives them their class.",
    ("execution", "Warning:"): "It puts them in the job's log.",
}


def warnings_in(node, function=None):
    """Each call that warns: the function around it, and the literal text in its first argument."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in ("warn", "warning", "warn_explicit"):
        constants = [part.value for part in ast.walk(node.args[0]) if isinstance(part, ast.Constant)]
        yield function, "".join(map(str, constants))
    for child in ast.iter_child_nodes(node):
        yield from warnings_in(child, node.name if isinstance(node, ast.FunctionDef) else function)


def test_each_warning_has_its_own_reason_and_each_reason_a_warning():
    unused, unexplained = set(REASONS), []
    for path in sorted([*(ROOT / "hydra_optim").rglob("*.py"), *(ROOT / "conf").rglob("*.py")]):
        source = path.read_text()
        for function, text in warnings_in(ast.parse(source)) if "warn" in source else ():
            keys = [key for key in unused if key[0] == path.stem and (key[1] == function or key[1] in text)]
            if keys:
                unused.remove(keys[0])
            else:
                unexplained.append(f"{path.relative_to(ROOT)}, in {function}: {text}")
    assert not unexplained, "If nobody reads this, is the result right? Then list it, and otherwise raise an error."
    assert not unused


def test_every_way_to_warn_is_found():
    source = """
def outer():
    warn(f"{a} first")
    def inner():
        warnings.warn("second", UserWarning)
    logging.getLogger("x").warning("third %s", a)
    log.info("no warning")
"""
    assert list(warnings_in(ast.parse(source))) == [("outer", " first"), ("inner", "second"), ("outer", "third %s")]
