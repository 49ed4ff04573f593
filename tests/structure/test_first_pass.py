"""The check that the first real pass makes of a plan without an example."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from hydra_optim import ConfigError
from hydra_optim.api import Builder
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigWarning
from tests.helpers import EXACT, config
from tests.structure import models
from tests.structure.models import TOKENS, Model, linear, table
from tests.structure.test_example import shard

pytestmark = pytest.mark.quick

CONTRADICTION = r"blocks.2.\S+ \(level 3\) feeds fc.\w+ \(level 0\)"


def build(model, *overrides, wrap=lambda model: model):
    """The plan, the wrapped model and the optimizer."""
    builder = Builder(Options.read(config("grouping=layer_decay", *overrides)), model, None, None)
    wrapped = wrap(model)
    return builder.plan, wrapped, builder.build(wrapped, 10, 5)[0]


def hooks(model):
    return sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules())


def test_a_right_plan_becomes_checked_and_nothing_stays_behind():
    plan, model, _ = build(models.in_order())
    assert "not checked yet" in str(plan)
    model(TOKENS)
    assert plan.to_dict()["check"] == {"status": "checked", "detail": "the first pass reached 21 of 21 parameters"}
    assert hooks(model) == 0 and not torch.overrides.has_torch_function((TOKENS,))


@pytest.mark.parametrize("wrap", [lambda model: model, DistributedDataParallel, shard])
def test_a_contradiction_warns_once(wrap, one_rank):
    plan, model, _ = build(models.head_first(), wrap=wrap)
    with pytest.warns(ConfigWarning, match=CONTRADICTION):
        model(TOKENS).sum().backward()
    model(TOKENS)
    assert plan.check.status == "contradicted"


def test_verify_can_raise_or_be_off():
    with pytest.raises(ConfigError, match=CONTRADICTION):
        build(models.head_first(), "grouping.verify=error")[1](TOKENS)
    plan, model, _ = build(models.head_first(), "grouping.verify=off")
    assert (hooks(model), plan.check.status) == (0, "unchecked")


def test_parameters_that_have_not_started_are_checked():
    _, model, _ = build(models.head_first(), "grouping.unfreeze_every=2", "+grouping.rules={a:{match:fc,start:0}}")
    with pytest.warns(ConfigWarning, match=CONTRADICTION):
        model(TOKENS)


def test_what_is_frozen_for_good_contradicts_nothing():
    plan, model, _ = build(models.head_first(), "grouping.freeze=fc")
    model(TOKENS)
    assert plan.check.status == "checked"


@pytest.mark.parametrize("reentrant", [False, True])
def test_children_that_are_called_one_by_one_under_checkpointing(reentrant):
    _, model, _ = build(models.head_first())
    x = model.embed(TOKENS) * 2
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    with pytest.warns(ConfigWarning, match=CONTRADICTION):
        model.fc(x.mean(1)).sum().backward()


def test_the_checked_pass_computes_the_same_bits():
    def gradients(verify):
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3)
        plan, model, _ = build(Model("embed encoder fc", embed=table(), encoder=encoder, fc=linear()), verify)
        with torch.no_grad():
            evaluated = model.eval()(TOKENS)
        model.train()(TOKENS).square().sum().backward()
        return plan.check.status, [evaluated, *(parameter.grad for parameter in model.parameters())]

    (status, checked), (_, plain) = gradients("grouping.verify=warn"), gradients("grouping.verify=off")
    assert status == "checked"
    torch.testing.assert_close(checked, plain, **EXACT)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_checks_nothing_and_sheds_its_hooks(duplicate):
    plan, model, _ = build(models.head_first())
    twin = duplicate(model)
    twin(TOKENS)
    assert (hooks(twin), plan.check.status) == (0, "pending")
    with pytest.warns(ConfigWarning):
        model(TOKENS)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_can_be_scripted_after_build():
    plan, model, _ = build(nn.Sequential(table(), *models.blocks(), linear()))
    twin = copy.deepcopy(model)
    torch.testing.assert_close(torch.jit.script(model)(TOKENS), torch.jit.script(twin)(TOKENS))
    assert (hooks(model), plan.check.status) == (0, "unchecked")


def test_a_head_at_the_stems_level_is_found_on_a_frozen_trunk():
    _, model, _ = build(models.head_first(), "grouping.freeze=[embed,blocks]")
    with pytest.warns(ConfigWarning, match=CONTRADICTION):
        model(TOKENS)


def test_a_pass_that_fails_does_not_count():
    plan, model, _ = build(models.in_order())
    with pytest.raises(IndexError):
        model(TOKENS + 100)
    assert plan.check.status == "pending" and not torch.overrides.has_torch_function((TOKENS,))
    model(TOKENS)
    assert plan.check.status == "checked"


def test_a_later_build_takes_over():
    _, model, _ = build(models.head_first())
    plan, _, _ = build(model, "grouping.layers=[embed,blocks.0,blocks.1,blocks.2]")
    model(TOKENS)
    assert (hooks(model), plan.check.status) == (0, "checked")


def test_a_compiled_model_is_never_called_checked():
    plan, _, _ = build(models.head_first(), wrap=torch.compile)
    assert "not checked: torch.compile hides the data flow; pass example_inputs" in str(plan)
    plan, model, _ = build(models.head_first())
    torch.compile(model, backend="eager", fullgraph=True)(TOKENS)
    assert plan.check.status == "pending"


def test_a_second_build_ends_the_check_of_the_first():
    _, model, _ = build(models.head_first(), "grouping.verify=error")
    build(model, "grouping.verify=off")
    assert hooks(model) == 0
