"""Networks without blocks, what is new beside a trunk, and blocks that names leave in the head."""

import random

import pytest
import torch
from torch import nn

from hydra_optim import ConfigError
from tests.helpers import small_vit
from tests.structure import models, oracle
from tests.structure.models import TOKENS, VECTORS, WIDTH, Block, Model, blocks, linear, table, token
from tests.structure.test_example import plan
from tests.structure.test_first_pass import build

pytestmark = pytest.mark.quick


def depths(found):
    return {entry.name: entry.level.depth for entry in found.entries}


def assert_depths(found, expected):
    """`expected` has the depth of all that starts with each of its keys."""
    for start, depth in expected.items():
        assert {value for name, value in depths(found).items() if name.startswith(start)} == {depth}, start


def assert_with_and_without_example(model, example, expected):
    guessed, model, _ = build(model)
    model(example)
    for found in (guessed, plan(model, example)):
        assert found.check.status == "checked"
        assert_depths(found, expected)


@pytest.mark.parametrize("seed", range(8))
def test_each_layer_of_an_mlp_is_a_level_and_takes_its_norm_along(seed):
    draw, layers, expected = random.Random(seed), [], {}
    for depth in range(2 + seed % 4, -1, -1):
        for layer in [linear(), *draw.choice([[], [nn.BatchNorm1d(WIDTH)], [nn.LayerNorm(WIDTH), nn.PReLU()]])]:
            expected[f"{len(layers)}."] = depth
            layers.append(layer)
        layers.append(nn.ReLU())
    assert_with_and_without_example(nn.Sequential(*layers), VECTORS[0], expected)


def test_norms_that_are_declared_apart_from_their_layers():
    norms = {f"bn{at}": nn.LayerNorm(WIDTH) for at in (1, 2)}
    model = Model("fc1 bn1 fc2 bn2 fc3", fc1=linear(), fc2=linear(), fc3=linear(), **norms)
    assert_with_and_without_example(model, VECTORS, {"fc1": 2, "bn1": 2, "fc2": 1, "bn2": 1, "fc3": 0})


class Recurrent(Model):
    def forward(self, x):
        return self.fc(self.rnn(super().forward(x))[0][..., :WIDTH])


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_each_layer_of_a_recurrent_stack_is_a_level(kind, bidirectional):
    rnn = kind(WIDTH, WIDTH, 3, bidirectional=bidirectional)
    expected = {f"rnn.{name}_l{at}": 3 - at for at in range(3) for name in ("weight_ih", "bias_hh")} | {"fc": 0}
    model = Recurrent("embed", embed=table(), rnn=rnn, fc=linear())
    assert_with_and_without_example(model, TOKENS, {"embed": 4, **expected})
    assert_with_and_without_example(Recurrent("", rnn=rnn, fc=nn.Sequential(linear())), VECTORS, expected)
    with pytest.raises(ConfigError, match="contradict") as said:
        plan(model, TOKENS, "grouping.layers=[fc,rnn,embed]")
    assert_depths(plan(model, TOKENS, *oracle.line_to_paste(said.value)), expected)


def test_parallel_output_layers_are_no_levels():
    class TwoTasks(Model):
        def forward(self, x):
            x = super().forward(x)
            return self.value(x), self.policy(x)

    model = TwoTasks("a b", a=linear(), b=linear(), value=linear(), policy=linear())
    assert_depths(plan(model, VECTORS), {"a": 2, "b": 1, "value": 0, "policy": 0})
    build(model)
    with pytest.raises(ConfigError, match="contradict"):
        model(VECTORS)


def test_one_block_has_no_depth():
    with pytest.raises(ConfigError, match="no repeated blocks"):
        plan(Model("embed block fc", embed=table(), block=Block(), fc=linear()), TOKENS)


class Thin(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.narrow, self.back = nn.LayerNorm(width), nn.Linear(width, 1), nn.Linear(1, width)

    def forward(self, x):
        return x + self.back(self.narrow(self.norm(x)))


def test_small_blocks_continue_a_trunk_only_on_its_residual_stream():
    parts = {"embed": table(), "large": blocks(2), "small": blocks(2, kind=Thin), "link": linear(), "fc": linear()}
    found = plan(Model("embed large small link fc", **parts), TOKENS)
    assert_depths(found, {"embed": 5, "large.1": 3, "small.0": 2, "small.1": 1, "fc": 0})
    assert_depths(plan(Model("embed large link small fc", **parts), TOKENS), {"embed": 3, "link": 0, "small": 0})


def test_the_first_pass_finds_blocks_that_names_left_in_the_head():
    model = Model("first blocks ups fc", first=linear(), blocks=blocks(2), ups=blocks(2), fc=linear())
    build(model)
    with pytest.raises(ConfigError, match=r"the plan has first.weight, first.bias 3 level.* the flow 5") as said:
        model(VECTORS)
    assert_depths(plan(model, None, *oracle.line_to_paste(said.value)), {"first": 5, "ups.0": 2, "ups.1": 1, "fc": 0})


def test_a_pass_that_was_seen_in_pieces_gives_no_line():
    backbone = Model("embed blocks", embed=table(), blocks=blocks(2))
    _, model, _ = build(Model("", backbone=backbone, mixer=nn.Sequential(*blocks(2))))
    features = model.backbone(TOKENS).detach()
    with pytest.raises(ConfigError, match=r"only in pieces.*Pass example_inputs") as said:
        model.mixer(features)
    assert "grouping.layers=" not in str(said.value)


@pytest.mark.parametrize("dropped", range(4))
def test_a_block_that_the_first_pass_skips_is_no_contradiction(dropped):
    steps = " ".join(f"blocks.{at}" for at in range(4) if at != dropped)
    found, model, _ = build(Model(f"embed {steps} fc", embed=table(), blocks=blocks(4), fc=linear()))
    model(TOKENS)
    assert found.check.status == "checked"


@pytest.mark.parametrize("of_blocks", [False, True])
def test_an_mlp_beside_a_tower_is_head(of_blocks):
    class Fusing(Model):
        def forward(self, pixels):
            return self.fc(self.tower(pixels).sum() + self.tabular(pixels[:, 0, 0]))

    def attending():
        return nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)

    own = Model("patch layers", patch=linear(), layers=nn.ModuleList(attending() for _ in range(2)))
    for tower in (small_vit(), Model("flat net", flat=nn.Flatten(1, 2), net=own)):
        tabular = nn.Sequential(linear(), *(Block() if of_blocks else linear() for _ in range(3)))
        model = Fusing("", tower=tower, tabular=tabular, fc=linear())
        assert_with_and_without_example(model, torch.zeros(1, 3, 8, 8), {"tabular": 0, "fc": 0})


def test_prompts_are_head_wherever_they_sit():
    inner = nn.ModuleList(Model("prefix block", prefix=token(), block=Block(), fc=linear()) for _ in range(2))
    parts = {"embed": table(), "soft_prompt": token(), "prompt_norm": nn.LayerNorm(WIDTH), "layers": inner}
    model = Model("embed soft_prompt prompt_norm layers fc", **parts, fc=linear())
    expected = {"embed": 3, "prompt_norm": 3, "layers.0.block": 2, "soft_prompt": 0, "layers.0.prefix": 0}
    assert_with_and_without_example(model, TOKENS, expected)
    assert plan(model, TOKENS, "grouping.layers=[[embed,prompt_norm],layers.0,layers.1]").check.status == "checked"


def test_a_module_that_is_called_a_prompt_may_be_a_trunk():
    model = Model("prompt_encoder", prompt_encoder=models.in_order())
    assert_with_and_without_example(model, TOKENS, {"prompt_encoder.embed": 4, "prompt_encoder.blocks.2": 1})


def test_a_lone_block_of_the_trunks_class_is_a_level():
    model = Model(
        "embed early blocks late fc", embed=table(), early=blocks(1), blocks=blocks(2), late=blocks(1), fc=linear()
    )
    assert_depths(plan(model, TOKENS), {"embed": 5, "early": 4, "blocks.0": 3, "blocks.1": 2, "late": 1, "fc": 0})


class Nest(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.down, self.inner, self.up = Block(), Nest(depth - 1) if depth > 1 else Block(), Block()

    def forward(self, x):
        x = self.down(x)
        return self.up(x + self.inner(x))


@pytest.mark.parametrize("depth", [2, 3, 5])
def test_a_network_that_nests_in_itself_has_a_level_for_each_step_down(depth):
    expected = {f"net.{'inner.' * at}down": depth + 1 - at for at in range(depth)}
    expected |= {f"net.{'inner.' * at}up": 0 for at in range(depth)}
    model = Model("first net fc", first=linear(), net=Nest(depth), fc=linear())
    assert_with_and_without_example(model, VECTORS, {"first": depth + 2, f"net.{'inner.' * depth}": 1, **expected})


def test_blocks_that_run_under_a_second_name():
    parts = {"embed": table(), "early": blocks(2), "late": blocks(2), "fc": linear()}
    model = Model("all", **parts, all=nn.Sequential(parts["embed"], *parts["early"], *parts["late"], parts["fc"]))
    assert_depths(plan(model, TOKENS), {"embed": 5, "early.0": 4, "early.1": 3, "late.0": 2, "late.1": 1, "fc": 0})


def test_blocks_that_run_side_by_side_are_no_levels():
    class Ensemble(Model):
        def forward(self, x):
            return sum(block(x) for block in self.blocks)

    _, model, _ = build(Ensemble("", blocks=blocks()))
    with pytest.raises(ConfigError, match="no blocks that follow each other"):
        model(VECTORS)


def test_a_layer_that_projects_a_text_is_no_prompt():
    model = Model("prompt_embed blocks fc", prompt_embed=linear(), blocks=blocks(), fc=linear())
    assert_with_and_without_example(model, VECTORS, {"prompt_embed": 4})


def test_towers_that_merge_within_one_network_lie_below_the_joint_blocks():
    class Merging(Model):
        def forward(self, x):
            return super().forward(self.a(self.a_in(x)) + self.b(self.b_in(x)))

    towers = {"a": nn.Sequential(*blocks(3)), "b": nn.Sequential(*blocks(2))}
    found = plan(Merging("joint fc", a_in=linear(), b_in=linear(), **towers, joint=blocks(2), fc=linear()), VECTORS)
    assert_depths(found, {"a_in": 6, "a.0": 5, "a.2": 3, "b_in": 5, "b.1": 3, "joint.0": 2, "joint.1": 1, "fc": 0})

    whole = {name: Model("embed blocks", embed=linear(), blocks=blocks(2)) for name in "ab"}
    fusing = Merging("joint fc", a_in=nn.Identity(), b_in=nn.Identity(), **whole, joint=blocks(2), fc=linear())
    assert_depths(plan(fusing, VECTORS), {"a.embed": 3, "b.embed": 3, "joint": 0})


def test_double_convolutions_are_blocks_whatever_they_are_called():
    class Double(nn.Sequential):
        def __init__(self):
            super().__init__(*(layer for _ in range(2) for layer in (nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))))

    model = Model("conv1 conv2 conv3 fc", conv1=Double(), conv2=Double(), conv3=Double(), fc=linear())
    assert_with_and_without_example(model, VECTORS, {"conv1": 3, "conv2": 2, "conv3": 1, "fc": 0})
