"""A model that 39c92b5 pickled between `build` and its first pass. The release before it left no hooks."""

from pathlib import Path

import pytest
import torch

from tests.helpers import build

STORED = Path(__file__).parents[1] / "stored/39c92b5/structure/waiting_for_first_pass.pt"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("then", ["run", "build", "script"])
def test_it_computes_what_it_did_and_sheds_its_hooks(then):
    stored = torch.load(STORED, weights_only=False)
    model = stored["model"]
    assert model._forward_pre_hooks
    if then == "build":
        build(model, "grouping=layer_decay")
    run = torch.jit.script(model) if then == "script" else model
    torch.testing.assert_close(run(stored["input"]), stored["output"])
    for module in model.modules():
        assert not module._forward_pre_hooks and not module._forward_hooks
        assert "__prepare_scriptable__" not in vars(module)
