"""The check that the first real pass makes of a plan without an example."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import hydra_optim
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
    assert b"hydra_optim" not in pickle.dumps(model)


@pytest.mark.parametrize("wrap", [lambda model: model, DistributedDataParallel, shard])
def test_a_contradiction_is_an_error_at_the_pass_and_at_every_update(wrap, one_rank):
    plan, model, optimizer = build(models.head_first(), wrap=wrap)
    with pytest.raises(ConfigError, match=CONTRADICTION):
        model(TOKENS)
    with pytest.raises(ConfigError, match=CONTRADICTION):
        optimizer.step()
    assert plan.check.status == "contradicted"


def test_verify_can_warn_once_or_be_off():
    _, model, optimizer = build(models.head_first(), "grouping.verify=warn")
    with pytest.warns(ConfigWarning, match=CONTRADICTION):
        model(TOKENS)
    model(TOKENS).sum().backward()
    optimizer.step()
    plan, model, _ = build(models.head_first(), "grouping.verify=off")
    assert (hooks(model), plan.check.status) == (0, "unchecked")


def test_parameters_that_have_not_started_are_checked():
    _, model, _ = build(models.head_first(), "grouping.unfreeze_every=2", "+grouping.rules={a:{match:fc,start:0}}")
    with pytest.raises(ConfigError, match=CONTRADICTION):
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
    with pytest.raises(ConfigError, match=CONTRADICTION):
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
    with pytest.raises(ConfigError):
        model(TOKENS)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_can_be_scripted_after_build_unless_its_levels_are_a_guess():
    def model():
        return nn.Sequential(table(), *models.blocks(), linear())

    plan, listed, _ = build(model(), "grouping.layers=['0','1','2','3']")
    twin = copy.deepcopy(listed)
    torch.testing.assert_close(torch.jit.script(listed)(TOKENS), torch.jit.script(twin)(TOKENS))
    assert (hooks(listed), plan.check.status) == (0, "unchecked")
    with pytest.raises(ConfigError, match="can't check them: TorchScript"):
        torch.jit.script(build(model())[1])
    with pytest.raises(ConfigError, match="can't check them: TorchScript"):
        build(model(), wrap=torch.jit.script)


def test_a_head_at_the_stems_level_is_found_on_a_frozen_trunk():
    _, model, _ = build(models.head_first(), "grouping.freeze=[embed,blocks]")
    with pytest.raises(ConfigError, match=CONTRADICTION):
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


def compiled_training(make, when, graphs):
    """Build, and give the plan and a function that makes one update under `torch.compile`."""

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def compiled(target):
        return torch.compile(target, backend=backend, fullgraph=True)

    torch.compiler.reset()
    model = Model("net", net=make()) if when == "its child" else make()
    if when == "a block":
        model.blocks[1] = compiled(model.blocks[1])
    plan, model, optimizer = build(model, wrap=compiled if when == "before build" else lambda model: model)
    if when in ("after build", "its child"):
        model = compiled(model if when == "after build" else lambda x, outer=model: outer.net(x))

    def update():
        model(TOKENS).sum().backward()
        assert plan.check.status == "pending" or any(optimizer.state.values())
        optimizer.step()

    return plan, update


@pytest.mark.parametrize("when", ["before build", "after build", "a block", "its child"])
def test_under_compile_the_check_comes_before_the_first_update(when):
    plan, update = compiled_training(models.head_first, when, [])
    with pytest.raises(ConfigError, match=r"blocks.2.\S+ \(level 3\) feeds (net.)?fc"):
        update()
    plan, update = compiled_training(models.in_order, when, graphs := [])
    update()
    assert (plan.check.status, plan.check.detail) == ("checked", "the first batch reached 21 of 21 parameters")
    compiled_once = len(graphs)
    update()
    assert len(graphs) == compiled_once


def test_a_checkpointed_backbone_still_compiles_whole_and_exports():
    class Checkpointing(Model):
        def forward(self, x):
            return checkpoint(self.net, x, use_reentrant=False)

    plan, update = compiled_training(lambda: Checkpointing("", net=models.in_order()), "after build", [])
    update()
    assert plan.check.status == "checked"
    plan, model, optimizer = build(models.in_order())
    torch.export.export(model, (TOKENS,))
    optimizer.step()
    assert plan.check.status == "pending"


def test_a_frozen_attention_and_a_batch_that_needs_autocast():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3).requires_grad_(False)
    plan, model, optimizer = build(Model("patch encoder fc", patch=linear(), encoder=encoder.eval(), fc=linear()))
    with torch.autocast("cpu"):
        model(models.VECTORS.bfloat16()).sum().backward()
    optimizer.step()
    assert plan.check.detail == "the first batch reached 40 of 40 parameters"


def test_guessed_levels_that_cannot_be_checked_are_an_error():
    class OnlyTrains(Model):
        def forward(self, x):
            assert self.training, "no eval mode"
            return super().forward(x)

    model = OnlyTrains("embed blocks fc", embed=table(), blocks=models.blocks(), fc=linear())
    model.fc = torch.compile(model.fc, backend="eager")
    plan, model, optimizer = build(model)
    model(TOKENS).sum().backward()
    with pytest.raises(ConfigError, match=r"can't check them.*no eval mode.*Pass example_inputs"):
        optimizer.step()
    assert plan.check.status == "unchecked"


def test_an_example_for_another_plan_is_no_first_pass():
    plan, model, _ = build(models.head_first())
    hydra_optim.plan(config("grouping=layer_decay"), model, example_inputs=TOKENS)
    assert plan.check.status == "pending"
    with pytest.raises(ConfigError, match=CONTRADICTION):
        model(TOKENS)


def test_the_first_pass_checks_what_an_example_missed():
    model = models.head_first()
    hydra_optim.build(config("grouping=layer_decay"), model, total_steps=5, example_inputs=lambda: model.embed(TOKENS))
    with pytest.raises(ConfigError, match=CONTRADICTION):
        model(TOKENS)


def test_a_new_input_layer_on_a_frozen_trunk_is_no_contradiction():
    plan, model, _ = build(models.input_last(), "grouping.freeze=blocks")
    model(models.VECTORS)
    assert plan.check.status == "checked"


def test_a_second_build_ends_the_check_of_the_first():
    _, model, _ = build(models.head_first())
    build(model, "grouping.verify=off")
    assert hooks(model) == 0
