"""An app for real processes: with x=0 a job is killed, and with workers=2 it waits for another launch."""

import os
import signal
import time
from pathlib import Path

from tests.runs.apps import as_app
from tests.sweeps.support import CONF, scripted


def loss(cfg, epoch):
    if cfg.x == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    Path(f"arrived{cfg.x}").touch()
    while len(list(Path().glob("arrived*"))) < cfg.workers:
        time.sleep(0.01)
    return cfg.x


if __name__ == "__main__":
    as_app(scripted(loss), CONF)()
