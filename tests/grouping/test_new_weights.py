"""What is new around a trunk that transformers' `from_pretrained` has loaded."""

import copy
import re

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from tests.helpers import config
from tests.structure.test_first_pass import build
from tests.structure.test_twin import IDS, TEXT

IMAGE = torch.zeros(1, 3, 32, 32)
STEM = 4  # the depth of the embeddings, below three layers


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    unloaded_bert().save_pretrained(folder)
    return folder


@pytest.fixture
def bert(checkpoint):
    return transformers.BertModel.from_pretrained(checkpoint)


def unloaded_bert():
    return transformers.BertModel(transformers.BertConfig(**TEXT))


class Wrapper(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)
        self.fc = nn.Linear(8, 2)

    def forward(self, ids):
        return self.fc(self.run(self, ids))


def fed_by(run, bert, **parts):
    """A model that adds the result of `run` to the word embeddings."""

    def forward(model, ids):
        return model.bert(inputs_embeds=model.bert.embeddings.word_embeddings(ids) + run(model, ids))[0]

    return Wrapper(forward, **parts, bert=bert)


def beside(run, bert, tower):
    return Wrapper(lambda model, ids: model.bert(ids)[0] + run(model.tower, ids).mean(), bert=bert, tower=tower)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, enable_nested_tensor=False)


def depths(model, prefix, *overrides, example=IDS):
    plan = hydra_optim.plan(config("grouping=layer_decay", *overrides), model, example_inputs=example)
    return {entry.level.depth for entry in plan.entries if entry.name.startswith(prefix)}


def first_pass_depths(model, prefix, *overrides):
    plan, model, _ = build(model, *overrides)
    model(IDS)
    assert plan.check.status == "checked"
    return {entry.level.depth for entry in plan.entries if entry.name.startswith(prefix)}


def offered_backbones(error):
    return re.findall(r"'(grouping\.backbone=.*?)'", str(error.value))


class EntityBert(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.entity_emb, self.fc = transformers.BertModel(config), nn.Embedding(16, 8), nn.Linear(8, 2)
        self.post_init()

    def forward(self, ids):
        return self.fc(self.bert(inputs_embeds=self.bert.embeddings.word_embeddings(ids) + self.entity_emb(ids))[0])


@pytest.mark.parametrize("read", [depths, first_pass_depths])
def test_a_subclass_may_have_only_new_weights_of_its_own(checkpoint, read):
    model = EntityBert.from_pretrained(checkpoint)
    assert (read(model, "entity_emb"), read(model, "bert.embeddings")) == ({0}, {STEM})
    assert depths(copy.deepcopy(model), "entity_emb") == {STEM}


@pytest.mark.parametrize("read", [depths, first_pass_depths])
@pytest.mark.parametrize(
    ("name", "make", "run"),
    [
        ("ctx", lambda: nn.Parameter(torch.zeros(1, 6, 8)), lambda model, ids: model.ctx),
        ("virtual_tokens", lambda: nn.Parameter(torch.zeros(6, 8)), lambda model, ids: model.virtual_tokens),
        ("entity_emb", lambda: nn.Embedding(16, 8), lambda model, ids: model.entity_emb(ids)),
        ("lstm", lambda: nn.LSTM(1, 8, 2), lambda model, ids: model.lstm(ids[..., None].float())[0]),
        (
            "projector",
            lambda: nn.Sequential(nn.Linear(1, 8), nn.GELU(), nn.Linear(8, 8)),
            lambda model, ids: model.projector(ids[..., None].float()),
        ),
    ],
)
def test_what_feeds_a_loaded_trunk_is_new(bert, read, name, make, run):
    model = fed_by(run, bert, **{name: make()})
    assert (read(model, name), read(model, "bert.embeddings")) == ({0}, {STEM})
    assert depths(fed_by(run, unloaded_bert(), **{name: make()}), name) == {STEM}


class WrappedEmbedding(nn.Module):
    def __init__(self, table, *shapes):
        super().__init__()
        self.table, self.added = table, nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, ids):
        return self.table(ids) + (self.added[0] if len(self.added) == 1 else self.added[0][ids] @ self.added[1])


@pytest.mark.parametrize(("shapes", "depth"), [([(6, 8)], 0), ([(16, 2), (2, 8)], STEM)], ids=["prompt", "adapter"])
def test_a_wrapper_around_a_loaded_embedding(bert, shapes, depth):
    bert.set_input_embeddings(WrappedEmbedding(bert.get_input_embeddings(), *shapes))
    for read in (depths, first_pass_depths):
        assert read(bert, "embeddings.word_embeddings.added") == {depth}


def test_what_replaces_or_copies_a_loaded_layer_keeps_its_level(bert):
    bert.embeddings.token_type_embeddings = nn.Embedding(3, 8)
    bert.encoder.layer[2] = type(bert.encoder.layer[0])(bert.config)
    model = fed_by(lambda model, ids: model.second(ids), bert, second=copy.deepcopy(bert.embeddings))
    assert depths(model, ("bert.embeddings", "second")) == {STEM}
    assert depths(model, "bert.encoder.layer.2") == {1}


def adapted(bert):
    def run(model, ids):
        hidden = model.bert.embeddings(ids)
        for layer, adapter in zip(model.bert.encoder.layer, model.adapters, strict=True):
            hidden = layer(hidden + adapter(hidden))
        return hidden

    adapters = nn.ModuleList(nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8)) for _ in range(3))
    return Wrapper(run, bert=bert, adapters=adapters)


def test_adapters_beside_loaded_layers_keep_their_levels(bert):
    assert [depths(adapted(bert), f"adapters.{at}") for at in range(3)] == [{3}, {2}, {1}]
    with pytest.raises(ConfigError, match="contradict") as error:
        first_pass_depths(adapted(bert), "adapters")
    assert not offered_backbones(error)


@pytest.mark.parametrize("example", [IDS, None])
@pytest.mark.parametrize("make", [unloaded_bert, lambda: nn.Sequential(nn.Embedding(16, 8), encoder())])
def test_an_unmarked_tower_is_an_error_with_both_fixes(bert, make, example):
    model = beside(lambda tower, ids: tower(ids)[0], bert, make())
    with pytest.raises(ConfigError, match=r"can't tell whether tower\S* is pretrained") as error:
        depths(model, "tower", example=example)
    if_new, if_pretrained = offered_backbones(error)
    assert first_pass_depths(model, "tower", if_new) == {0}
    assert first_pass_depths(model, "tower", if_pretrained) >= {1, 2, 3}
    assert depths(model, "bert.embeddings", "+grouping.rules.new={match:tower,lr:1}") == {STEM}
    assert depths(model, "bert.embeddings", "grouping.freeze=tower") == {STEM}


def test_unmarked_blocks_on_top_are_an_error(bert):
    def run(model, ids):
        return model.doc(model.bert(ids)[0] + model.speaker(ids))

    model = Wrapper(run, bert=bert, speaker=nn.Embedding(16, 8), doc=encoder())
    with pytest.raises(ConfigError, match=r"whether doc\.layers is pretrained") as error:
        depths(model, "doc")
    with pytest.raises(ConfigError, match="is pretrained"):  # `speaker` would still have a level
        depths(model, "doc", "+grouping.rules.new={match:doc,lr:1}")
    (if_new,) = offered_backbones(error)
    assert first_pass_depths(model, ("doc", "speaker"), if_new) == {0}


def test_many_convolutions_before_a_loaded_trunk_are_an_error(bert):
    features = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(4)))
    model = fed_by(lambda model, ids: model.features(IMAGE + ids.sum()).mean(), bert, features=features)
    with pytest.raises(ConfigError, match=r"whether features is pretrained.*backbone=\[bert\]"):
        depths(model, "features")
    with pytest.raises(ConfigError, match="whether features is pretrained"):
        first_pass_depths(model, "features")


@pytest.mark.parametrize("read", [depths, first_pass_depths])
def test_a_copy_of_a_loaded_tower_is_pretrained(bert, read):
    model = beside(lambda tower, ids: tower(ids)[0], bert, copy.deepcopy(bert))
    for parameter in model.tower.parameters():
        parameter.data += 0.002 * torch.randn_like(parameter)  # as after training
    assert read(model, "tower") == {0, 1, 2, 3, STEM}


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.create_model("test_vit", img_size=32),
        lambda: nn.Sequential(*list(torchvision.models.resnet18().children())[:5]),
    ],
)
def test_a_librarys_tower_is_pretrained(bert, make):
    found, expected = (
        depths(beside(lambda tower, ids: tower(IMAGE + ids.sum()), text, make()), "tower")
        for text in (bert, unloaded_bert())
    )
    assert found == expected >= {1, 2, 3}


def unmarked_with_a_prompt():
    return fed_by(lambda model, ids: model.ctx, unloaded_bert(), ctx=nn.Parameter(torch.zeros(1, 6, 8)))


def test_a_rules_lr_contradicts_nothing_unless_the_level_sets_the_start():
    rule = "+grouping.rules.new={match:ctx,lr:1}"
    assert first_pass_depths(unmarked_with_a_prompt(), "ctx", rule) == {0}
    for overrides in ([rule, "grouping.unfreeze_every=1"], ["+grouping.rules.new={match:ctx,lr_mult:2}"]):
        with pytest.raises(ConfigError, match="contradict"):
            first_pass_depths(unmarked_with_a_prompt(), "ctx", *overrides)


def test_a_contradiction_offers_the_backbone():
    with pytest.raises(ConfigError, match=r"contradict") as error:
        first_pass_depths(unmarked_with_a_prompt(), "ctx")
    assert offered_backbones(error) == ["grouping.backbone=[bert]"]
    assert first_pass_depths(unmarked_with_a_prompt(), "ctx", *offered_backbones(error)) == {0}
