"""What the optimizer's tests share: quick configs, and the same step written with torch's and timm's own tools."""

import functools
import io
import itertools
import math

import pytest
import timm.optim
import torch
import yaml
from timm.utils import adaptive_clip_grad
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hydra_optim
from hydra_optim.config.option import SCHEMAS
from tests import helpers
from tests.helpers import EXACT, advance, assert_same_weights, give_gradients, net

_DEFAULTS = {"optimizer": "adamw", "grouping": "no_decay", "schedule": "cosine", "clip": "none", "penalty": "none"}
_TARGETS = {(schema.group, schema.option): target for target, schema in SCHEMAS.items()}


def config(*overrides):
    """As `compose` gives it for plain overrides, without the quarter of a second that Hydra takes."""
    if any(override.startswith("+") for override in overrides):
        return helpers.config(*overrides)
    values = dict(override.split("=", 1) for override in overrides)
    cfg = {group: {"_target_": _TARGETS[group, values.pop(group, default)]} for group, default in _DEFAULTS.items()}
    for path, value in values.items():
        group, key = path.split(".")
        cfg[group][key] = yaml.safe_load(value)
    return cfg


def build(model, *overrides, total=100, per_epoch=10):
    return hydra_optim.build(config(*overrides), model, total_steps=total, steps_per_epoch=per_epoch)


def build_foreign(model, target, *overrides, **keys):
    cfg = {**config("schedule=constant", *overrides), "optimizer": {"_target_": target, **keys}}
    return hydra_optim.build(cfg, model, total_steps=100)


def sampled(*axes):
    """The whole product for `make zoo`. `make test` has only enough of it that every value of every axis occurs."""
    axes = [list(axis) for axis in axes]
    longest = max(map(len, axes))
    sample = [tuple(axis[turn % len(axis)] for axis in axes) for turn in range(longest)]
    return [pytest.param(*case, marks=() if case in sample else pytest.mark.zoo) for case in itertools.product(*axes)]


def zoo_except(values, sample):
    return [pytest.param(value, marks=() if value in sample else pytest.mark.zoo) for value in values]


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


ROUNDED = "optimizer.master_weights=false", "optimizer.stochastic_rounding=true"
SIX_BYTES = *ROUNDED, "optimizer.state_bits=8"


def wide_net(dtype=torch.float32):
    """Its second and third weights are large enough for small state: one with short blocks, and one without."""
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 16, 1), torch.nn.Conv2d(16, 29, 3), torch.nn.Linear(256, 17), torch.nn.Linear(17, 2)
    return torch.nn.Sequential(*layers).to(dtype)


partial = functools.partial
ORACLES = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "sgd optimizer.nesterov=true optimizer.fused=false": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "sgd optimizer.dampening=0.3": partial(torch.optim.SGD, momentum=0.9, dampening=0.3),
    "fused_sgd optimizer.momentum=0": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw optimizer.amsgrad=true": partial(torch.optim.AdamW, amsgrad=True),
    "adamw optimizer.fused=false": torch.optim.AdamW,
    "fused_adam": torch.optim.AdamW,
    "fused_adam optimizer.adam_w_mode=false": torch.optim.Adam,
    "lamb": timm.optim.Lamb,
    "lamb optimizer.fused=false optimizer.max_grad_norm=0.1": partial(timm.optim.Lamb, max_grad_norm=0.1),
    "fused_lamb optimizer.max_grad_norm=null": partial(timm.optim.Lamb, max_grad_norm=None),
    "rmsprop optimizer.momentum=0.5": partial(torch.optim.RMSprop, momentum=0.5),
    "radam": torch.optim.RAdam,
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
    "lion": timm.optim.Lion,
    "lion optimizer.betas=[0.5,0.8]": partial(timm.optim.Lion, betas=(0.5, 0.8)),
    "lars": partial(timm.optim.Lars, momentum=0.9),
    "muon": partial(timm.optim.Muon, nesterov=True, eps=1e-8),
    "timm optimizer.name=AdamP": partial(timm.optim.AdamP, wd_ratio=0.01, nesterov=True),
    "timm optimizer.name=lambc": partial(timm.optim.Lamb, trust_clip=True),
}
CLIPS = {
    "none": lambda params: None,
    "global_norm": lambda params: clip_grad_norm_(params, 1),
    "global_norm clip.norm_type=inf": lambda params: clip_grad_norm_(params, 1, math.inf),
    "norm": lambda params: [clip_grad_norm_(p, 1) for p in params],
    "value": lambda params: clip_grad_value_(params, 1),
    "adaptive": adaptive_clip_grad,
}
PENALTIES = {"none": torch.zeros_like, "l1": torch.sign, "l2": torch.clone}


def make(model, option, clip="none", penalty="none", backend="auto"):
    overrides = f"optimizer={option} optimizer.lr=0.01 optimizer.weight_decay=0.1 schedule=constant clip={clip}".split()
    coefficient = ["penalty.coeff=0.05"] if penalty != "none" else []
    return build(model, *overrides, f"penalty={penalty}", *coefficient, f"optimizer.backend={backend}")[0]


def reference(model, option, clip="none", penalty="none"):
    """The same step, written out with torch's and timm's own tools."""
    params = list(model.parameters())
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in params]
    for group in groups if option == "muon" else ():
        group.update({} if group["params"][0] is model[3].weight else {"use_fallback": True, "nesterov": False})
    optimizer = ORACLES[option](groups, lr=0.01)

    def step():
        live = [p for p in params if p.grad is not None]
        CLIPS[clip](live)
        for p in live:
            p.grad += 0.05 * PENALTIES[penalty](p.detach()) * (p.ndim > 1)
        optimizer.step()

    return step


def compare(option, clip="none", penalty="none", *, dtype=torch.float32, prepare=None, backend="auto", steps=7):
    ours, theirs = net(dtype=dtype), net(dtype=dtype).float()
    optimizer, step_theirs = make(ours, option, clip, penalty, backend), reference(theirs, option, clip, penalty)
    for step in range(steps):
        for model in (ours, theirs):
            give_gradients(model, step)
            if prepare:
                prepare(model, step)
        optimizer.step(), step_theirs()
    saved = optimizer.state_dict()
    names = [name for group in saved["param_groups"] for name in group["param_names"]]
    found = {name: saved["state"].get(at, {}).get("master", ours.get_parameter(name)) for at, name in enumerate(names)}
    # Muon orthogonalises in bf16, which turns a last-digit difference into a third-digit one.
    tolerance = {"rtol": 1e-4, "atol": 1e-3 if option == "muon" else 2e-6}
    torch.testing.assert_close(found, dict(theirs.named_parameters()), **tolerance)
    assert all(torch.equal(value.to(dtype), ours.get_parameter(name)) for name, value in found.items())
    assert not torch.equal(theirs[3].weight, net(dtype=dtype).float()[3].weight)


def skips_without_a_trace(option, clip, penalty, dtype, poison, backend="auto", steps=3):
    models = net(dtype=dtype), net(dtype=dtype)
    optimizers = [make(model, option, clip, penalty, backend) for model in models]
    for step in range(steps):
        give_gradients(models[0], 99)
        models[0][3].bias.grad[1] = poison
        optimizers[0].step()
        assert optimizers[0].skipped
        for model, optimizer in zip(models, optimizers, strict=True):
            advance(model, optimizer, None, [step])
            assert not optimizer.skipped
    assert_same_weights(*models, **EXACT)


def missing(model, step):
    model[5].weight.grad = None if step in (0, 1, 4) else model[5].weight.grad


def zeros(model, step):
    for p in model.parameters() if step in (0, 3) else ():
        p.grad.zero_()


def channels_last_midway(model, step):
    if step == 2:
        model.to(memory_format=torch.channels_last)
    weight = model[0].weight  # and a gradient that is laid out otherwise
    weight.grad = weight.grad.contiguous(memory_format=torch.contiguous_format if step % 2 else torch.channels_last)


def with_gaps(model, step):
    if step == 1:
        model[3].weight.data = model[3].weight.data.repeat_interleave(2, dim=1)[:, ::2]


def speed_up_tritons_interpreter(monkeypatch):
    """At each call of a helper, the interpreter patches `triton.language` again as it did at the launch."""
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    def call_without_patching(self, *args, **kwargs):
        is_ours = self.fn.__module__.startswith("hydra_optim")
        return self.rewrite()(*args, **kwargs) if is_ours else call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_without_patching)
