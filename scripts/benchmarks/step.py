"""One optimizer step: its time and its memory."""

import argparse
from collections.abc import Callable
from typing import Any

import timm
import timm.optim
import torch
from torch.nn.utils import clip_grad_norm_

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show


class Subject:
    """A model with gradients, and the ways to step it."""

    def __init__(self, name: str, device: str, dtype: torch.dtype = torch.float32):
        torch.manual_seed(0)
        self.model = timm.create_model(name).to(device, dtype)
        self.params = list(self.model.parameters())
        self._grads = [torch.randn_like(p) * 1e-2 for p in self.params]  # of a norm that gets clipped
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad = grad.clone()

    def refill(self) -> None:
        torch._foreach_copy_([p.grad for p in self.params], self._grads)

    def ours(self, *overrides: str) -> Run:
        cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=constant", *overrides])
        return hydra_optim.build(cfg, self.model)[0].step

    def groups(self, decay: float) -> list[dict[str, Any]]:
        groups = timm.optim.param_groups_layer_decay(self.model, decay, self.model.no_weight_decay())
        return [{**group, "lr": 1e-3 * group["lr_scale"]} for group in groups]

    def timms(self, name: str, decay: float) -> Any:
        return timm.optim.create_optimizer_v2(self.model, name, lr=1e-3, weight_decay=decay, layer_decay=0.75)

    def clipped(self, optimizer: torch.optim.Optimizer) -> Run:
        return lambda: (clip_grad_norm_(self.params, 1.0), optimizer.step())

    def floor(self) -> Run:
        """AdamW with a clip moves 32 bytes a parameter, and an in-place add 12: this is scaled by 32 / 12."""
        return torch.no_grad()(lambda: torch._foreach_add_(self.params, self._grads, alpha=1e-9))

    def masters_by_hand(self) -> Run:
        masters = [p.detach().float() for p in self.params]
        weights = [p.detach().clone() for p in self.params]  # or ours would see them changed at every step
        optimizer = torch.optim.AdamW(masters, fused=True)

        @torch.no_grad()
        def step() -> None:
            for master, param in zip(masters, self.params, strict=True):
                master.grad = param.grad.float()
            clip_grad_norm_(masters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_copy_(weights, masters)

        return step

    def races(self) -> dict[str, dict[str, Callable[[], Run]]]:
        """Each comparison's runs, unmade, since an optimizer's state is large."""
        adamw, sgd, clip = torch.optim.AdamW, torch.optim.SGD, "clip=global_norm"
        if self.params[0].dtype != torch.float32:
            return {
                "AdamW with clipping, bf16 weights and fp32 masters": {
                    "ours": lambda: self.ours(clip),
                    "by hand: copy, clip_grad_norm_, fused, copy back": self.masters_by_hand,
                }
            }
        return {
            "AdamW with clipping": {
                "ours": lambda: self.ours(clip),
                "one group a tensor, torch's default": lambda: self.clipped(
                    adamw([{"params": [p]} for p in self.params])
                ),
                "timm's default": lambda: self.clipped(self.timms("adamw", 0.05)),
                "torch's fused, by hand": lambda: self.clipped(adamw(self.groups(0.05), fused=True)),
                "the memory floor": self.floor,
            },
            "AdamW without clipping": {
                "ours": self.ours,
                "torch's fused, by hand": lambda: adamw(self.groups(0.05), fused=True).step,
            },
            "SGD with clipping": {
                "ours": lambda: self.ours("optimizer=sgd", "optimizer.lr=1e-3", "optimizer.weight_decay=1e-4", clip),
                "timm's default": lambda: self.clipped(self.timms("momentum", 1e-4)),
                "torch's fused, by hand": lambda: self.clipped(sgd(self.groups(1e-4), momentum=0.9, fused=True)),
            },
            "LAMB": {
                "ours": lambda: self.ours("optimizer=lamb"),
                "timm's": lambda: self.timms("lamb", 0.01).step,
            },
        }


def step(args: argparse.Namespace) -> None:
    for label, name in MODELS.items():
        for dtype in (torch.float32, torch.bfloat16):
            subject = Subject(name, args.device, dtype)
            for title, makers in subject.races().items():
                rounds = args.rounds * (4 if "without" in title else 1)  # it looks for 2%
                seconds = medians({key: make() for key, make in makers.items()}, rounds, subject.refill)
                if "the memory floor" in seconds:
                    seconds["the memory floor"] *= 32 / 12
                show(f"{label}: {title}", seconds)


def _bytes_beyond_state(make: Callable[[], Run], device: str) -> int:
    """The most that tensors took during two steps, less what stays as the optimizer's state."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run: Any = make()
        run(), run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes() if device in str(event.device_type()).lower() else 0
        peak = max(peak, held)
    scratch = getattr(getattr(run, "__self__", None), "_step", None)  # ours stays too, and is no state
    return peak - held + (scratch._scratch._bytes.numel() if scratch and scratch._scratch._bytes is not None else 0)


def memory(args: argparse.Namespace) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        subject = Subject(MODELS["ViT-B"], args.device, dtype)
        largest = 4 * max(p.numel() for p in subject.params)
        for title, makers in subject.races().items():
            print(f"\nViT-B: {title}: peak memory beyond the state")
            for name, make in makers.items():
                if make != subject.floor:
                    subject.refill()
                    size = _bytes_beyond_state(make, args.device)
                    print(f"  {name:<58}{size / 1e6:10.1f} MB {size / largest:8.2f} x the largest tensor")


PARTS = [step, memory]
