import random

import pytest
import torch

from hydra_optim.train.batches import Epoch
from hydra_optim.train.keys import Train


def read(sample):
    """An image whose every pixel is its label."""
    return torch.full((3, 16, 16), float(sample[1])), sample[1]


def counted(batches):
    """Each sample that has a weight in the loss: its label, its partner's, and its image's mean."""
    return sorted(
        (int(batch.labels[at]), int(batch.mixed_labels[at]), round(float(batch.images[at].mean()), 4))
        for batch in batches
        for at in batch.weights.nonzero().flatten()
    )


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_ranks_shares_out_the_batches_of_one_and_counts_each_sample_once(seed):
    draw = random.Random(seed)
    count, world_size = draw.randint(1, 20), draw.randint(2, 5)
    keys = Train(batch_size=draw.randint(1, 9), mixup=draw.choice([0, 0.5]), cutmix=draw.choice([0, 1]), seed=seed)
    samples = [(None, label) for label in range(count)]
    alone = Epoch(samples, read, keys, epoch=3)
    ranks = [Epoch(samples, read, keys, 3, rank, world_size) for rank in range(world_size)]
    for index in range(len(alone)):
        assert counted(part[index] for part in ranks) == counted([alone[index]])
    assert [label for label, *_ in counted(alone[index] for index in range(len(alone)))] == list(range(count))


@pytest.mark.parametrize("seed", range(5))
def test_cutmix_gives_each_label_its_share_of_the_pixels(seed):
    batch = Epoch([(0, label) for label in range(4)], read, Train(cutmix=1.0, seed=seed), epoch=0)[0]
    for image, label, other in zip(batch.images, batch.labels, batch.mixed_labels, strict=True):
        assert (image == label).float().mean() == pytest.approx(batch.mix)
        assert ((image == label) | (image == other)).all()
