"""A small job for the trainer, and ways to disturb one."""

import math
import os

import pytest

from tests.commands import TINY
from tests.helpers import Tiny

FEW_DIGITS = ["data.test_fraction=0.85", "data.val_fraction=0.05", "train.batch_size=18"]  # 10 updates an epoch
SMALL = [*TINY, *FEW_DIGITS]
FLAKY = [*SMALL, "model._target_=tests.train.support.flaky"]


def zoo(*values):
    """A case of a catalogue that only `make zoo` runs. A command takes most of a second, even to fail."""
    return pytest.param(*values, marks=pytest.mark.zoo)


def flaky(num_classes, bad):
    """A model whose gradients are infinite in the backward passes numbered `bad`."""
    model, passes = Tiny(num_classes), iter(range(10**6))
    model.fc.bias.register_hook(lambda grad: grad + (math.inf if next(passes) in bad else 0))
    return model


def signal_group_at(number, update):
    """Just after `update`: the run stops at a save that is due, in a validation, or after one more update."""
    from hydra_optim.train.monitor import Monitor

    Monitor.update = lambda self, epoch, done, *_: done == update and os.killpg(0, number)
