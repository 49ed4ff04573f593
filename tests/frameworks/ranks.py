"""An app for one process or two ranks. Every update is on all the samples, so both must reach the same weights.

`+framework=` is trainer or lightning, and `+strategy=` is auto, ddp or fsdp2. With `STOP_AT` in the environment, the
last rank gets SIGTERM at that update.
"""

import os
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import hydra_optim
from hydra_optim.distributed import whole
from tests.frameworks import apps

TRAIN = apps.TRAIN[:16]


class Sharded(apps.Module):
    def configure_model(self):
        for part in (*self.net.blocks, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def with_lightning(cfg, net, ranks, events):
    from lightning.pytorch.strategies import ModelParallelStrategy

    strategy = ModelParallelStrategy(ranks, 1) if cfg.strategy == "fsdp2" else cfg.strategy
    trainer = apps.make_lightning(cfg.epochs, devices=ranks, strategy=strategy)
    module = (Sharded if cfg.strategy == "fsdp2" else apps.Module)(
        net, events if trainer.global_rank == ranks - 1 else {}
    )
    return trainer, module, DataLoader(TRAIN, len(TRAIN) // ranks, shuffle=True), DataLoader(apps.VAL, 4)


def with_trainer(cfg, net, ranks, events):
    keys = {"per_device_train_batch_size": len(TRAIN) // ranks, "per_device_eval_batch_size": 4}
    if cfg.strategy == "fsdp2":
        import accelerate

        # Accelerate shards only for accelerators, though FSDP2 itself runs on the CPU.
        accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
        keys.update(fsdp=True, fsdp_config={"auto_wrap_policy": "NO_WRAP", "state_dict_type": "SHARDED_STATE_DICT"})
    is_last = int(os.environ.get("RANK", 0)) == ranks - 1
    trainer = apps.make_trainer(net, cfg.epochs, events=events if is_last else {}, **keys)
    trainer.train_dataset = TRAIN
    return (trainer,)


@hydra_optim.main(str(apps.CONF), "config", metric="eval_loss", mode="min", seed="seed")
def main(cfg, run):
    net, ranks = apps.Net(dropout=0), 1 if cfg.strategy == "auto" else 2
    events = {int(os.environ["STOP_AT"]): "sigterm"} if "STOP_AT" in os.environ else {}
    run.fit(*(with_lightning if cfg.framework == "lightning" else with_trainer)(cfg, net, ranks, events))
    weights = {name: whole(value) for name, value in net.state_dict().items()}
    rank = torch.distributed.get_rank() if ranks > 1 else 0
    torch.save(weights, Path(run.folder, f"rank{rank}.weights"))


if __name__ == "__main__":
    main()
