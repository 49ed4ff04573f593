"""Planning with `example_inputs`."""

import copy
import random

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from tests.helpers import EXACT, config, meta, small_vit
from tests.structure import models, oracle
from tests.structure.models import TOKENS, VECTORS, Block, Model, blocks, linear, table, token

pytestmark = pytest.mark.quick


def plan(model, example, *overrides):
    return hydra_optim.plan(config("grouping=layer_decay", *overrides), model, example_inputs=example)


def levels_of(found, paths):
    by_path = [
        {entry.level.level for entry in found.entries if f"{entry.name}.".startswith(f"{path}.")} for path in paths
    ]
    return [level for (level,) in by_path]


CASES = [
    (models.head_first, TOKENS, {"embed": 0, "blocks.0": 1, "fc": 4}),
    (models.unembed, TOKENS, {"embed": 0, "unembed": 4}),
    (models.input_last, VECTORS, {"input_proj": 0, "fc": 4}),
    (models.parallel_lists, TOKENS, {"embed": 0, "attns.0": 1, "mlps.0": 1, "attns.2": 3, "mlps.2": 3, "fc": 4}),
    (models.two_lists, TOKENS, {"embed": 0, "early.1": 2, "late.0": 3, "fc": 5}),
    (models.mae, VECTORS, {"cls_token": 0, "patch_embed": 0, "blocks.2": 3, "mask_token": 4, "decoder_blocks": 4}),
    (models.adapters, TOKENS, {"base.embed": 0, "base.blocks.2": 3, "adapters.0": 1, "adapters.2": 3, "base.fc": 4}),
    (models.bare_adapters, TOKENS, {"adapters.0": 1, "adapters.1": 2, "adapters.2": 3}),
    (models.u_net, VECTORS, {"first": 0, "down1": 1, "down4": 4, "up1": 5}),
]


@pytest.mark.parametrize(("make", "example", "expected"), CASES)
def test_the_flow_places_everything(make, example, expected):
    model = make()
    found = plan(model, example)
    assert levels_of(found, expected) == list(expected.values())
    assert not oracle.faults(found, oracle.feeders(model, model(example)))
    assert "The levels are checked against the data flow: the example reached" in str(found)


@pytest.mark.parametrize(("make", "example", "expected"), CASES)
def test_without_an_example_a_plan_is_right_or_its_message_has_the_fix(make, example, expected):
    model = make()
    try:
        hydra_optim.build(config("grouping=layer_decay"), model, total_steps=5)
        model(example)
        line = []
    except ConfigError as error:
        if make in (models.parallel_lists, models.two_lists):
            assert "Pass example_inputs" in str(error) and "grouping.layers=" not in str(error)
            return
        line = oracle.line_to_paste(error)
    assert bool(line) == (make not in (models.unembed, models.mae))
    assert levels_of(plan(model, None, *line), expected) == list(expected.values())


def test_two_pieces_of_one_class_stay_one_block():
    layers = nn.ModuleList(Model("attend mix", attend=Block(), mix=Block()) for _ in range(2))
    found = plan(Model("embed layers fc", embed=table(), layers=layers, fc=linear()), TOKENS)
    assert levels_of(found, ["layers.0", "layers.1", "fc"]) == [1, 2, 3]


def generate(draw):
    """The steps of a model in running order, each with the level that it must get."""
    steps = [(linear(), 0), *((token(), 0) for _ in range(draw.randint(0, 2)))]
    count, stages = 0, draw.randint(1, 3)
    for stage in range(stages):
        if stage and draw.random() < 0.5:
            steps.append((linear(), count + 1))
        length = draw.randint(2, 3)
        members = blocks(length)
        steps.append((draw.choice([members, nn.Sequential(*members)]), range(count + 1, count + length + 1)))
        count += length
    return [*steps, (nn.LayerNorm(models.WIDTH), count + 1), (token(), count + 1), (linear(), count + 1)]


@pytest.mark.parametrize("seed", range(12))
def test_nonsense_names_and_a_shuffled_declaration_change_no_level(seed):
    draw = random.Random(seed)
    steps = generate(draw)
    names = ["".join(draw.choices("bcdfgjkqvxz", k=6)) for _ in steps]
    parts = [(name, part) for name, (part, _) in zip(names, steps, strict=True)]
    model = Model(" ".join(names), **dict(draw.sample(parts, len(parts))))
    expected = {}
    for name, (_, level) in zip(names, steps, strict=True):
        expected |= {f"{name}.{at}": one for at, one in enumerate(level)} if isinstance(level, range) else {name: level}
    assert levels_of(plan(model, VECTORS), expected) == list(expected.values())


@pytest.mark.parametrize("form", ["tuple", "dict", "function", "closure", "meta"])
def test_every_form_of_example(form):
    model = meta(models.head_first) if form == "meta" else models.head_first()
    examples = {
        "tuple": (TOKENS,),
        "dict": {"x": TOKENS},
        "function": lambda given: given(torch.zeros(1, 2, dtype=torch.long)).sum(),
        "closure": lambda: model.forward(TOKENS),
        "meta": TOKENS,
    }
    assert levels_of(plan(model, examples[form]), ["fc"]) == [4]


def shard(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


@pytest.mark.parametrize("wrap", [torch.compile, DistributedDataParallel, shard])
def test_a_wrapped_model_is_traced_and_still_trains(wrap, one_rank):
    model = wrap(models.head_first())
    before = list(model.parameters())
    assert levels_of(plan(model, TOKENS), ["embed", "fc"]) == [0, 4]
    assert all(one is other for one, other in zip(before, model.parameters(), strict=True))
    if wrap is not torch.compile:
        model(TOKENS).sum().backward()
        assert all(parameter.grad is not None for parameter in before)


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.norm = nn.Embedding(10, 8, max_norm=0.1), blocks(), nn.BatchNorm1d(3)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(1))
        self.is_initialised = False

    def forward(self, tokens):
        self.is_initialised, self.last = True, torch.ones(2)
        self.calls += random.random() + np.random.rand() + torch.rand(())
        self.norm.weight.data = self.norm.weight.data * 2
        self.norm.bias.data.add_(1)
        return self.norm.train()(nn.Sequential(*self.blocks)(self.embed(tokens)))


@pytest.mark.parametrize("fails", [False, True])
def test_tracing_leaves_everything_as_it_was(fails):
    model = Restless()
    model.blocks[1].eval()

    def snapshot():
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        modes = [module.training for module in model.modules()]
        return generators, torch.get_rng_state().tolist(), modes, model.is_initialised

    weights, before = copy.deepcopy(model.state_dict()), snapshot()
    if fails:
        with pytest.raises(ConfigError, match="ZeroDivisionError"):
            plan(model, lambda: (model(TOKENS), 1 / 0))
    else:
        assert plan(model, TOKENS).check.status == "checked"
    torch.testing.assert_close(model.state_dict(), weights, **EXACT)
    assert snapshot() == before


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_example_that_the_model_rejects(device):
    with pytest.raises(ConfigError, match=r"rejects example_inputs. AssertionError: Input height \(5\)") as error:
        plan(small_vit().to(device), torch.zeros(1, 3, 5, 5))
    assert isinstance(error.value.__cause__, AssertionError)


def test_a_model_that_cannot_be_traced_says_so():
    model = meta(models.in_order)
    found = plan(model, lambda: model(TOKENS).sum().item())
    assert "can't be traced" in str(found) and "not checked" in str(found)
    assert found.to_dict()["check"]["status"] == "pending"


def test_an_example_that_misses_the_blocks_checks_nothing():
    model = models.in_order()
    found = plan(model, lambda: model.embed(TOKENS))
    assert (found.check.status, found.check.detail) == ("unchecked", "the example reached 1 of 21 parameters")
    assert levels_of(found, ["embed", "blocks.2", "fc"]) == [0, 3, 4]


def test_a_write_through_a_view_carries_the_flow():
    class Writing(Model):
        def forward(self, x):
            joined = torch.zeros(2, 3, 8)
            joined[:, 1:] = self.late(x)[:, 1:]
            return super().forward(joined)

    assert levels_of(plan(Writing("blocks fc", blocks=blocks(), late=linear(), fc=linear()), VECTORS), ["late"]) == [0]


def test_a_projector_between_two_trunks_is_head():
    class Captioner(Model):
        def forward(self, pixels, tokens):
            return self.text.rest(self.projector(self.vision(pixels)) + self.text.embed(tokens))

    vision = Model("patch blocks", patch=linear(), blocks=blocks(2))
    text = Model("", embed=table(), rest=nn.Sequential(*blocks(4)))
    found = plan(Captioner("", projector=linear(), text=text, vision=vision), (VECTORS, TOKENS))
    depths = {entry.name: entry.level.depth for entry in found.entries}
    assert [depths[f"{name}.weight"] for name in ("vision.patch", "projector", "text.embed")] == [3, 0, 5]
    assert found.check.status == "checked"


def test_a_timm_model_keeps_its_own_levels_and_a_layer_before_it_is_stem():
    cait = meta(timm.create_model, "cait_xxs24_224", depth=3)  # its class token joins after the blocks
    pixels = torch.zeros(1, 3, 224, 224)
    assert plan(cait, pixels).to_dict()["tensors"] == plan(cait, None).to_dict()["tensors"]
    model = Model("net fc", net=Model("vit", vit=small_vit()), fc=nn.Linear(4, 4), colours=nn.Conv2d(1, 3, 1))
    model.steps.insert(0, "colours")
    assert levels_of(plan(model, torch.zeros(1, 1, 8, 8)), ["colours", "fc"]) == [0, 3]


def test_levels_that_you_list_are_checked_too():
    with pytest.warns(ConfigWarning, match=r"embed.weight \(level 3\) feeds blocks.0") as said:
        found = plan(models.in_order(), TOKENS, "grouping.layers=[blocks.0,blocks.1,blocks.2]", "grouping.verify=warn")
    assert "CONTRADICTS" in str(found)
    assert oracle.line_to_paste(said[0].message) == ["grouping.layers=[embed,blocks.0,blocks.1,blocks.2]"]


def test_adapters_do_not_outrank_blocks_of_one_matrix():
    small = nn.ModuleList(Model("norm fc", norm=nn.LayerNorm(8), fc=linear()) for _ in range(3))
    adapters = nn.ModuleList(nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8)) for _ in range(3))
    model = models.Adapted("", base=Model("", embed=table(), blocks=small, fc=linear()), adapters=adapters)
    paths = ["base.blocks.0", "adapters.0", "base.blocks.2", "adapters.2", "base.fc"]
    assert levels_of(plan(model, TOKENS), paths) == [1, 1, 3, 3, 4]


def test_swapped_neighbours_are_a_contradiction():
    with pytest.raises(ConfigError, match=r"blocks.1.\S+ \(level 3\) feeds blocks.2"):
        plan(models.in_order(), TOKENS, "grouping.layers=[embed,blocks.0,blocks.2,blocks.1]")


def test_towers_that_are_listed_in_a_row():
    with pytest.raises(ConfigError, match=r"a.0 to a.3 is listed below b.0 to b.1") as said:
        plan(models.towers(), VECTORS, "grouping.layers=[[a_in,b_in],a.0,a.1,a.2,a.3,b.0,b.1]")
    found = plan(models.towers(), VECTORS, *oracle.line_to_paste(said.value))
    assert levels_of(found, ["a_in", "a.3", "b_in", "b.1", "fuse"]) == [0, 4, 2, 4, 5]


def test_a_line_quotes_what_hydra_would_read_as_a_number():
    model = nn.Sequential(Model("embed blocks fc", fc=linear(), embed=table(), blocks=blocks()), linear())
    with pytest.raises(ConfigError) as error:
        plan(model, TOKENS, "grouping.layers=['1','0.blocks.0','0.embed']")
    assert levels_of(plan(model, None, *oracle.line_to_paste(error.value)), ["0.embed", "0.fc"]) == [0, 4]


def test_the_flow_gives_muon_its_input_and_output_layers():
    model = Model("c blocks b a", a=linear(), blocks=nn.Sequential(Block(), Block()), b=linear(), c=linear())
    found = plan(model, VECTORS, "optimizer=muon", "+grouping.rules={ends:{role:[embedding,head],lr:0.5}}")
    described = found.to_dict()["tensors"]
    assert [described[f"{name}.weight"]["role"] for name in "abc"] == ["head", "hidden", "embedding"]
    assert {name for name, entry in described.items() if entry["lr"] == 0.5} == {
        "a.weight",
        "a.bias",
        "c.weight",
        "c.bias",
    }
    assert "Muon takes 5 parameters (320 elements). It leaves out the vectors, and: a.weight, c.weight." in str(found)
