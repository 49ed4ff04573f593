import copy
import functools
import json
import math
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.tuning.loss_curve import has_diverged, read_curve
from tests import manual
from tests.helpers import EXACT, Holder, assert_same_weights, config, small_vit

SGD = ("optimizer=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0")
SHORT = {"start_lr": 1e-3, "end_lr": 1e-1, "steps": 20, "progress": False}
LRS = [1e-7 * 10 ** (8 * step / 99) for step in range(100)]


def regression():
    torch.manual_seed(0)
    model = Holder(backbone=nn.Linear(4, 8), head=nn.Linear(8, 1))
    return (
        model,
        lambda x: (model.head(model.backbone(x).tanh()) - x[:, :1]).square().mean(),
        list(torch.randn(3, 8, 4)),
    )


@pytest.mark.parametrize(
    ("accumulate", "scaler", "scaling"),
    [(1, False, ()), (2, True, ()), (2, False, ("optimizer.base_batch_size=4", "optimizer.batch_scaling=linear"))],
)
def test_it_equals_a_plain_loop_with_the_configs_ratios_and_clip(accumulate, scaler, scaling):
    model, loss_fn, batches = regression()
    cfg = config(
        *SGD, "grouping=backbone_head", "clip=global_norm", "clip.max_norm=0.5", "schedule.warmup=50%", *scaling
    )
    scaler = torch.amp.GradScaler("cpu", growth_interval=2) if scaler else None
    keys = {"accumulate": accumulate, "scaler": scaler, "batch_size": 16, **SHORT}
    found = hydra_optim.find_lr(cfg, model, loss_fn, batches, **keys)

    optimizer = torch.optim.SGD([{"params": model.backbone.parameters()}, {"params": model.head.parameters()}])
    lrs, losses = numpy.geomspace(1e-3, 1e-1, 20).tolist(), []
    for step, lr in enumerate(lrs):
        for group, ratio in zip(optimizer.param_groups, (0.1, 1), strict=True):
            group["lr"] = lr * ratio * (4 if scaling else 1)
        optimizer.zero_grad()
        loss = loss_fn(torch.cat([batches[(step * accumulate + part) % 3] for part in range(accumulate)]))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    assert found.lrs == pytest.approx(lrs) and found.losses == pytest.approx(losses, rel=1e-3)
    assert scaler is None or scaler.get_scale() == 65536


@pytest.mark.parametrize("curvature", [1, 1000])
def test_on_a_parabola_it_suggests_a_stable_learning_rate_and_stops(curvature, tmp_path, capsys):
    """Gradient descent is fastest at 1 / curvature, and diverges beyond twice that."""
    model = Holder(backbone=nn.Linear(1, 1, bias=False), head=nn.Linear(1, 1, bias=False))
    cfg = config(*SGD, "grouping=backbone_head", "grouping.head_lr=0.1")
    draw = torch.Generator().manual_seed(0)
    targets = 5 + 0.1 * torch.randn(100, generator=draw)
    found = hydra_optim.find_lr(
        cfg, model, lambda y: curvature / 2 * (model.head.weight - y).square(), iter(targets), end_lr=100
    )
    assert 0.1 / curvature < found.suggestion < 2 / curvature
    assert found.diverged and 2 / curvature < found.lrs[-1] < 20 / curvature
    assert str(found).startswith(f"Suggestion: optimizer.lr={found.suggestion:g}.") and "head_lr" in str(found)
    assert "Range test" in capsys.readouterr().err
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["losses"] == found.losses
    with pytest.raises(ConfigError, match=r"must end in \.png"):
        found.plot(tmp_path / "curve.pdf")


def noisy(curve, seed, noise=0.05):
    draw = random.Random(seed)
    return [curve(lr) + draw.gauss(0, noise) for lr in LRS]


def valley(lr):
    """Falls by 2 around 1e-4, is lowest near 5e-4, and is back where it began at 6e-3."""
    return 2 * math.exp(-lr / 1.5e-4) + lr / 3e-3


def read(losses):
    stop = next((count for count in range(len(losses)) if has_diverged(losses[:count])), len(losses))
    return read_curve(LRS[:stop], losses[:stop], diverged=stop < len(losses))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (100, -500), (1, -2)])
def test_the_suggestion_ignores_noise_a_bad_batch_and_the_losss_units(scale, offset):
    for seed in range(15):
        losses = noisy(valley, seed)
        losses[15 + seed] += 20
        assert 1.5e-4 < read([scale * loss + offset for loss in losses]).suggestion < 6e-4


@pytest.mark.parametrize(
    ("curve", "words"),
    [
        (lambda lr: 2, "never fell"),
        (lambda lr: 2 + lr * 100, "never fell"),
        (lambda lr: 2 - math.log10(1 + lr * 100), "Raise end_lr"),
        (lambda lr: 2 * math.exp(-lr * 100), "Raise end_lr"),
        (lambda lr: 2 if lr == LRS[0] else 3 + 1e-5 / lr, "never fell"),
    ],
)
def test_a_curve_that_supports_no_suggestion(curve, words):
    """Noise can look like a valley, but only rarely."""
    readings = [read(noisy(curve, seed)) for seed in range(40)]
    assert sum(reading.suggestion is None and words in reading.reason for reading in readings) >= 39


def test_a_start_that_is_far_too_high(tmp_path):
    model, loss_fn, batches = regression()
    found = hydra_optim.find_lr(config(*SGD), model, loss_fn, batches, start_lr=1e20, end_lr=1e30, progress=False)
    assert str(found) == "No suggestion. The loss diverged almost at once. Lower start_lr."
    found.plot(tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


class Stateful(nn.Module):
    """Changes, in a forward pass, all that one can."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.register_buffer("seen", torch.zeros(1), persistent=False)
        self.register_buffer("cache", None)
        self.cached = 0

    def forward(self, x):
        assert self.training
        self.seen, self.cache, self.cached = self.seen + 1, x, len(x)
        self.register_buffer("late", x)
        return self.last(nn.functional.dropout(self.norm(self.first(x)))) * random.random() * numpy.random.rand()


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_it_leaves_no_trace(error):
    model = Stateful().eval()
    model.first.weight.grad = gradient = torch.ones(4, 4)
    untouched, calls = copy.deepcopy(model), []
    loader = DataLoader(torch.randn(16, 4), batch_size=8, shuffle=True, generator=torch.Generator())

    def loss_fn(x):
        calls.append(model.first.weight.requires_grad)
        if error and len(calls) == 5:
            raise error
        return model(x).square().mean()

    def draws():
        return random.getstate(), numpy.random.get_state()[1:3][1], *map(bytes, states())

    def states():
        return torch.get_rng_state().numpy(), loader.generator.get_state().numpy()

    before = draws()
    try:
        with torch.no_grad():
            hydra_optim.find_lr(config("grouping.freeze=first"), model, loss_fn, loader, **SHORT)
    except KeyboardInterrupt:
        assert len(calls) == 5
    assert draws() == before and len(calls) >= 5 and not any(calls)
    assert_same_weights(model, untouched, **EXACT)
    assert (model.seen.item(), model.cache, model.cached) == (0, None, 0) and not hasattr(model, "late")
    assert not any(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert model.first.weight.grad is gradient and model.last.weight.grad is None


class Noisy(Dataset):
    def __init__(self):
        self.transforms = [SimpleNamespace(generator=numpy.random.default_rng(0))]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((4,), index + self.transforms[0].generator.random()) / 8


class Reshuffling:
    """A sampler that counts its own epochs, and shuffles its indices in place."""

    def __init__(self):
        self.epoch, self.indices = 0, numpy.arange(8)

    def __iter__(self):
        self.epoch += 1
        numpy.random.default_rng(self.epoch).shuffle(self.indices)
        return iter(self.indices.tolist())


def jitter(samples, draw):
    return torch.stack(samples) + draw.random()


def seeded():
    return torch.Generator().manual_seed(0)


def collating_in_a_closure():
    draw = random.Random(0)
    return {"batch_size": 4, "collate_fn": lambda samples: jitter(samples, draw)}


LOADERS = {
    "batch sampler": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(8), generator=seeded()), 4, False)},
    "own sampler": lambda: {"batch_size": 4, "sampler": Reshuffling()},
    "partial": lambda: {"batch_size": 4, "collate_fn": functools.partial(jitter, draw=random.Random(0))},
    "closure": collating_in_a_closure,
    "lasting workers": lambda: {"batch_size": 1, "num_workers": 1, "persistent_workers": True, "generator": seeded()},
}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_as_if_nothing_happened(kind):
    used, twin = (DataLoader(Noisy(), **LOADERS[kind]()) for _ in range(2))
    torch.testing.assert_close(list(used), list(twin), **EXACT)
    model, loss_fn, _ = regression()
    hydra_optim.find_lr(config(*SGD), model, loss_fn, used, **SHORT)
    torch.testing.assert_close(list(used), list(twin), **EXACT)


def test_stages_are_left_out_and_an_earlier_optimizer_goes_on_as_if_nothing_happened():
    staged = config(*SGD, "+grouping.rules={late:{match:backbone,start:2}}")
    models = []
    for tried in (False, True):
        model, loss_fn, batches = regression()
        optimizer, scheduler = hydra_optim.build(staged, model, total_steps=4)
        if tried:
            losses = hydra_optim.find_lr(staged, model, loss_fn, batches, **SHORT).losses
        for batch in batches:
            optimizer.zero_grad()
            loss_fn(batch).backward()
            optimizer.step()
            scheduler.step()
        models.append(model)
    assert_same_weights(*models, **EXACT)
    assert losses == hydra_optim.find_lr(config(*SGD), *regression(), **SHORT).losses


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: {"batches": []}, "batches is empty"),
        (lambda f: {"batches": iter(torch.ones(7, 2, 4))}, "ran out after 7 batches"),
        (lambda f: {"batches": torch.ones(8, 4)}, "must be a list of batches"),
        (lambda f: {"batches": None}, "must be a list of batches"),
        (lambda f: {"loss_fn": lambda x: f(x).expand(8)}, r"shape \(8,\), not a scalar"),
        (lambda f: {"loss_fn": lambda x: f(x).item()}, "gave a float"),
        (lambda f: {"loss_fn": lambda x: f(x).detach()}, "without gradients"),
        (lambda f: {"loss_fn": lambda x: f(x) * math.nan}, "nan before any update"),
        (lambda f: {"loss_fn": regression()[1]}, "no parameter that trains"),
        (lambda f: {"loss_fn": nn.CrossEntropyLoss()}, "must take one batch"),
        (lambda f: {"loss_fn": lambda model, x: f(x)}, "must take one batch"),
        (lambda f: {"loss_fn": lambda x: ((loss := f(x)).backward(), loss)[1]}, "calls backward"),
        (lambda f: {"start_lr": 0}, "start_lr=0 must be"),
        (lambda f: {"end_lr": 1e-4}, "must be above start_lr"),
        (lambda f: {"steps": 3}, "at least 20"),
        (lambda f: {"cfg": config("optimizer.lr=0")}, "leaves no ratios"),
        (lambda f: {"model": nn.Linear(1, 1, device="meta")}, "meta device"),
    ],
)
def test_bad_input_is_named_and_the_weights_are_kept(change, words):
    model, loss_fn, batches = regression()
    arguments = {"cfg": config(), "model": model, "loss_fn": loss_fn, "batches": batches, **SHORT}
    with pytest.raises(ConfigError, match=words):
        hydra_optim.find_lr(**{**arguments, **change(loss_fn)})
    assert_same_weights(model, regression()[0], **EXACT)


def test_no_hook_stays_on_the_model():
    model = small_vit()
    with pytest.raises(ConfigError, match="batches is empty"):
        hydra_optim.find_lr(
            config("grouping=layer_decay", "grouping.freeze_norm_stats=true"), model, model, [], **SHORT
        )
    for owner in (*model.modules(), *model.parameters()):
        hooks = [getattr(owner, name) for name in dir(owner) if name.endswith("_hooks")]
        assert not any(found for found in hooks if isinstance(found, dict))


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = manual.run("tuning.md", "find_lr", "monitor")
    assert 3e-4 < found["result"].suggestion < 3e-2 and (tmp_path / "find_lr.png").exists()
    assert [layer["name"] for layer in found["rows"][0]["layers"]] == ["stem", "level_1", "level_2", "head"]
