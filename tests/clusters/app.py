"""An app for real processes. Its loss is x, and it notes each epoch that it starts in the file `trained`.

In its second epoch, a job with x=0 is killed, one with x=1 is killed once if the file `fragile` exists, and one with
x=2 goes slowly if it finds the file `slow`. Each job waits until `workers` processes have begun one.
"""

import os
import signal
import time
from pathlib import Path

import hydra_optim


def take(name):
    """Whether the file was there."""
    try:
        Path(name).unlink()
    except FileNotFoundError:
        return False
    return True


@hydra_optim.main("../sweeps/conf", "config", metric="val_loss", mode="min", seed="seed", ignore=["workers"])
def main(cfg, run):
    import torch

    run.keep(model=torch.nn.Linear(1, 1))
    Path(f"process{os.getpid()}").touch()
    while len(list(Path().glob("process*"))) < cfg.workers:
        time.sleep(0.1)
    is_slow = cfg.x == 2 and take("slow")
    for epoch in run.epochs(cfg.epochs):
        with Path("trained").open("a") as file:
            print(cfg.x, epoch, os.environ.get("RANK", 0), file=file)
        if epoch == 1 and (cfg.x == 0 or (cfg.x == 1 and take("fragile"))):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(2 * is_slow)
        run.log(val_loss=cfg.x)


if __name__ == "__main__":
    main()
