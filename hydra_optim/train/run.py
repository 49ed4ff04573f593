"""One training job, from its config to its folder."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

from omegaconf import DictConfig

from hydra_optim.errors import ConfigError, RunError
from hydra_optim.grouping.display import as_text
from hydra_optim.train import checkpoints, machine, resuming, seeds
from hydra_optim.train.folder import RunFolder
from hydra_optim.train.job import Job, Setup
from hydra_optim.train.learner import Learner
from hydra_optim.train.loop import Diverged, Loop
from hydra_optim.train.models import check_fit, input_of, make_model
from hydra_optim.train.monitor import summary_writer
from hydra_optim.train.recorder import Progress, Recorder
from hydra_optim.train.stopping import Signals

log = logging.getLogger(__name__)


def run(cfg: DictConfig) -> float:
    """Train, and return the last validation accuracy."""
    job, ranks = Job.current(cfg), machine.Ranks.join()
    with ExitStack() as stack:
        folder = RunFolder(job, stack)
        try:
            source, finished = ranks.on_first(folder.claim)
            return _train(job, folder, source, ranks, stack) if finished is None else float(finished)
        except Exception as error:
            expected = isinstance(error, ConfigError | RunError)
            reason = str(error) if expected else f"{type(error).__name__}: {error}"
            if job.sweep:  # Hydra raises only a sweep's first error
                log.error("%s failed: %s", job.folder.name, reason, exc_info=not expected)
            if folder.mine:
                with suppress(RunError):  # the disk may be the cause
                    folder.report("diverged" if isinstance(error, Diverged) else "failed", reason=reason)
            raise


def _train(job: Job, folder: RunFolder, source: Path | None, ranks: machine.Ranks, stack: ExitStack) -> float:
    setup = Setup.read(job.cfg)
    train, config = setup.train, folder.result["config"]
    device = stack.enter_context(machine.share(train, job, ranks))
    if train.tensorboard:
        summary_writer()
    state = checkpoints.read_run(source) if source else None
    data = ranks.on_first(lambda: setup.data.settings.build())
    fingerprint = data.fingerprint()
    changes = resuming.check_resumable(state, config, fingerprint) if state else []

    seeds.reseed(train.seed, "weights", device=device)
    model = make_model(setup.model, setup.data.settings, data.classes, weights=state is None)
    if state:
        resuming.restore_weights(model, state["model"])
    wanted = input_of(model, setup.data.settings)
    check_fit(model.to(device), wanted, len(data.classes), device)
    loop = Loop(train, data, wanted, device, ranks)
    learner = Learner(setup, model, device, ranks, loop.per_epoch)
    progress = Progress()
    if state:
        learner.load_state_dict(state, changes)
        progress = Progress(**state.pop("progress"))
        log.info("Resuming %s at update %d.", source, progress.updates)
        del state

    log.info(
        "%s training and %s validation samples of %d classes; %s updates on %s, in %s\n%s",
        *(f"{len(data.train):,}", f"{len(data.val):,}", len(data.classes), f"{loop.total:,}"),
        *(device if ranks.size == 1 else f"{ranks.size} ranks", job.folder, as_text(learner.plan, most=8)),
    )
    identity = {"config": config, "classes": data.classes, "data": fingerprint}
    recorder = Recorder(folder, ranks, progress, {**identity, "steps_per_epoch": loop.per_epoch})
    signals = stack.enter_context(Signals())
    recorder.begin(stack, train, learner.plan, source)
    loop.run(learner, progress, recorder, signals)
    if not ranks.on_first((job.folder / checkpoints.LAST).exists):  # it was resumed at its very end
        loop.save([checkpoints.LAST])
    accuracy = recorder.finish()
    if ranks.total(len(signals.caught))[0] and job.sweep:  # it came too late to stop this job, but not the next
        signals.obey()
    return accuracy
