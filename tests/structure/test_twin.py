"""After `plan`, `build` and `find_lr`, a model behaves as a twin that they never touched."""

import copy
import functools
import random
import weakref
from collections import deque
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import compile_compatible_method_lru_cache

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.modules import unwrapped
from tests.helpers import EXACT, config
from tests.structure import models
from tests.structure.test_example import shard

pytestmark = pytest.mark.quick

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXT, IMAGES = {**SIZES, "vocab_size": 16}, {**SIZES, "image_size": 4, "patch_size": 2}
IDS, PIXELS = torch.tensor([[9, 9, 9, 9, 3, 4]]), torch.linspace(0, 1, 48).view(1, 3, 4, 4)
LLAVA = {
    "text_config": {**TEXT, "model_type": "llama"},
    "vision_config": {**IMAGES, "model_type": "clip_vision_model"},
    "image_token_index": 9,
}
T5 = {"vocab_size": 16, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 2, "num_heads": 2}
TRANSFORMERS = {
    "BertModel": (TEXT, {"input_ids": IDS}),
    "LlavaForConditionalGeneration": (LLAVA, {"input_ids": IDS, "pixel_values": PIXELS}),
    "ViTModel": (IMAGES, {"pixel_values": PIXELS}),
    "T5Model": (T5, {"input_ids": IDS, "decoder_input_ids": IDS}),
}


def use(call, model, run):
    """`run` takes the model, and gives a tensor."""
    cfg = config("grouping=layer_decay", "schedule=constant")
    if call == "find_lr":
        hydra_optim.find_lr(cfg, model, lambda _: run(model).mean(), [0], end_lr=1e-2, steps=20, progress=False)
    else:
        getattr(hydra_optim, call)(cfg, model, example_inputs=run)


@pytest.mark.parametrize(
    ("name", "call"),
    [*((name, "plan") for name in TRANSFORMERS), ("BertModel", "build"), ("LlavaForConditionalGeneration", "find_lr")],
)
def test_transformers_collect_each_hidden_state_and_attention_once(name, call):
    cls, (keys, inputs) = getattr(transformers, name), TRANSFORMERS[name]
    model = cls(cls.config_class(**copy.deepcopy(keys), attn_implementation="eager")).eval()
    twin = copy.deepcopy(model)

    def outputs(model):
        found = model(**inputs, output_hidden_states=True, output_attentions=True)
        return [value for value in tree_leaves(dict(found)) if isinstance(value, torch.Tensor)]

    use(call, model, lambda model: outputs(model)[0])
    expected = outputs(twin)
    assert len(expected) > 7
    torch.testing.assert_close(outputs(model), expected, **EXACT)


SET_UP, IS_WARM = weakref.WeakSet(), False


class Cache:
    def __init__(self):
        self.total, self.history = torch.zeros(()), []


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Remembering(nn.Module):
    """Each pass depends on all that earlier passes left, wherever they left it."""

    hooked, passes = set(), 0

    def __init__(self):
        super().__init__()
        self.net, self.is_set_up = models.in_order(), False
        self.seen, self.recent, self.by_length, self.cache = [], deque(maxlen=9), {"all": []}, Cache()
        self.notes, self.counts = SimpleNamespace(calls=0), numpy.zeros(1)
        self.generators = torch.Generator().manual_seed(0), random.Random(0), numpy.random.default_rng(0)
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def set_up(self):
        global IS_WARM
        if not self.is_set_up:
            self.net.fc.weight.register_hook(lambda gradient: 2 * gradient)
            parametrize.register_parametrization(self.net.fc, "bias", Doubling())
        for is_done in (id(self) in Remembering.hooked, self in SET_UP, IS_WARM):
            if not is_done:
                self.net.register_forward_hook(lambda module, inputs, output: 2 * output)
        self.is_set_up = IS_WARM = True
        Remembering.hooked.add(id(self))
        SET_UP.add(self)

    def forward(self, tokens):
        self.set_up()
        lists = self.seen, self.recent, self.by_length["all"], self.cache.history
        for found in lists:
            found.append(tokens)
        Remembering.passes += 1
        self.notes.calls += 1
        self.counts += 1
        self.cache.total += 1
        counted = sum(map(len, lists)) + Remembering.passes + self.notes.calls + self.counts[0] + self.cache.total
        torchs, pythons, numpys = self.generators
        return self.net(tokens) + counted + torch.rand((), generator=torchs) + pythons.random() + numpys.random()


@pytest.mark.parametrize("call", ["plan", "find_lr"])
def test_marks_hooks_and_caches_wherever_they_are(call, monkeypatch):
    def first_pass(is_used):
        monkeypatch.setitem(globals(), "IS_WARM", False)
        Remembering.hooked, Remembering.passes = set(), 0
        model = Remembering()
        if is_used:
            use(call, model, lambda model: model(models.TOKENS))
        output = model(models.TOKENS)
        output.sum().backward()
        return output, model.net.fc.weight.grad

    torch.testing.assert_close(first_pass(is_used=True), first_pass(is_used=False), **EXACT)


def test_an_example_that_the_model_changes_in_place_is_put_back():
    model, batch = nn.Sequential(nn.ReLU(inplace=True), *models.blocks()), models.VECTORS.clone()
    hydra_optim.plan(config(), model, example_inputs=batch)
    assert torch.equal(batch, models.VECTORS)


def test_a_lazy_buffer_is_refused():
    model = nn.Sequential(*models.blocks(), nn.LazyBatchNorm1d(affine=False))
    for call in ("plan", "find_lr"):
        with pytest.raises(ConfigError, match="running_mean belongs to a lazy module"):
            use(call, model, lambda model: model(models.VECTORS))


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped")
@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("call", ["plan", "find_lr"])
def test_fsdp2_keeps_the_hooks_of_its_first_pass(call, is_gathered, one_rank):
    model = shard(models.in_order())
    if is_gathered:
        model(models.TOKENS)
    use(call, model, lambda model: model(models.TOKENS))
    model(models.TOKENS)  # it leaves the root's parameters gathered, and a hook shards them for `state_dict`
    assert all(isinstance(weight, DTensor) for weight in model.state_dict().values())


def test_unwrapping(one_rank):
    model = models.Model("module", module=models.linear())
    assert unwrapped(torch.compile(nn.parallel.DistributedDataParallel(torch.compile(model)))) is model


@pytest.mark.parametrize("memoize", [functools.cache, compile_compatible_method_lru_cache()])
def test_a_memoized_method_keeps_nothing_from_the_example(memoize):
    class Memoizing(models.Model):
        @memoize
        def offset(self):
            return 2 * self.fc.bias

        def forward(self, tokens):
            return super().forward(tokens) + self.offset()

    model = Memoizing("embed blocks", embed=models.table(), blocks=models.blocks(), fc=models.linear())
    hydra_optim.plan(config("grouping=layer_decay"), model, example_inputs=models.TOKENS)
    model(models.TOKENS).sum().backward()
    assert model.fc.bias.grad.tolist() == [12] * models.WIDTH
