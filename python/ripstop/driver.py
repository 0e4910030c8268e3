"""`fit(workers=N)` in a plain script or a notebook: the caller's side."""

from __future__ import annotations

import codecs
import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import torch

from ripstop import _core, data, driver_process, randomness, runs, shipping
from ripstop.errors import JobFailed, whole_number
from ripstop.monitor import Audience
from ripstop.monitor_process import InProcess

if TYPE_CHECKING:
    from ripstop.job import Job
    from ripstop.trainer import Trainer


def fit(trainer: Trainer, workers: int, arguments: dict[str, Any]) -> None:
    """Runs `trainer.fit(**arguments)` as a job, and loads its last state into `trainer`."""
    workers = whole_number("workers", workers, least=1, below=_core.MAX_WORKERS + 1)
    job = trainer.job
    job._close_loop()
    with open(os.memfd_create("ripstop-fit"), "w+b") as cargo:
        shipping.pack((trainer, arguments), cargo, _parts(trainer, arguments))
        directory = runs.claim_own_folder()
        earlier = _checkpoints(directory)
        settings = {
            "path": sys.path,
            "argv": sys.argv,
            "file": getattr(sys.modules["__main__"], "__file__", None),
            "dtype": str(torch.get_default_dtype()),
        }
        launch = [str(cargo.fileno()), str(workers), str(directory), json.dumps(settings)]
        monitors = None
        if trainer._monitors:
            monitors = InProcess(_core.Follower(directory, 0), Audience(trainer._monitors))
        status, interruption = _supervise(launch, cargo.fileno(), monitors)

    trained = status == 0 or _checkpoints(directory) != earlier
    if trained and (place := _core.restore_checkpoint(directory, job._carried)):
        _catch_up(job, place, arguments)
    # What `on_train_end` has changed is in no checkpoint.
    if (final := directory / f"{driver_process.FINAL_STATE}.safetensors").exists():
        _core.restore_export(final, job._carried)
        final.unlink()
    if status == 0 and interruption is None:
        if monitors is not None:
            monitors.finish(job._where().step)
        return
    runs.release_own_folder(directory)
    if monitors is not None:
        if not isinstance(interruption, Exception):  # Else one of them has just raised it.
            monitors.tend()
        monitors.abandon()
    raise interruption or JobFailed(_cause(directory, status))


def _catch_up(job: Job, place: _core.Place, arguments: dict[str, Any]) -> None:
    """Leaves the job, its sampler and the generators as if the call had run here."""
    before = job._where()
    batched = arguments["batch_sampler"] is not None
    if (sampler := arguments["batch_sampler" if batched else "sampler"]) is not None:
        draw = data.drawing(sampler, batched=batched)
        for epoch in range(*(at.epoch + (at.step_in_epoch > 0) for at in (before, place))):
            draw(epoch, 0)  # Only for what it does to a generator of the sampler's own.
    job._start_from(place)
    job._last_stream = arguments["train_set"] if place.shards else None
    randomness.reseed(_core.seed_after(job._seed or 0, place.step))


def _parts(trainer: Trainer, arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from {"the model": trainer.model, "the optimizer": trainer.optimizer, **arguments}.items()
    for callback in trainer._callbacks:
        yield getattr(callback, "_description", f"the callback {type(callback).__name__}"), callback
    for name, item in trainer.job._carried.objects.items():
        yield f"state[{name!r}]", item
    yield from {"loss_fn or weight_fn": trainer._objective, "the metrics": trainer._metrics}.items()
    yield from {"step_fn": trainer._step_fn, "eval_fn": trainer._eval_fn}.items()


def _checkpoints(directory: Path) -> set[Path]:
    return set(directory.glob("checkpoints/*.json"))


def _cause(directory: Path, status: int) -> str:
    began = (directory / "events.jsonl").exists()
    if began and (message := json.loads(_core.job_status(directory)).get("message")):
        return str(message)
    return f"the job in {directory} ended with status {status}. Any cause is shown above."


def _supervise(
    arguments: list[str], cargo: int, monitors: InProcess | None
) -> tuple[int, BaseException | None]:
    """Returns the launcher's exit status, and the exception for which it was stopped, if any."""
    # A notebook sees only what goes through Python's own streams.
    direct = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
    output = None if direct else subprocess.PIPE
    sys.stdout.flush()
    interruption: BaseException | None = None
    with (
        subprocess.Popen(
            [sys.executable, "-Pc", "import ripstop.driver_process as d; d.launch()", *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[cargo],
            start_new_session=True,  # An interrupt reaches it once, from here.
        ) as launcher,
        selectors.DefaultSelector() as pipes,
    ):
        for pipe, stream in ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)):
            if pipe is not None:
                pipes.register(pipe, selectors.EVENT_READ, _Relay(stream))
        while True:
            try:
                while launcher.poll() is None:
                    _relay(pipes, wait_s=0.05)
                    if monitors is not None and interruption is None:
                        monitors.tend()
                while _relay(pipes, wait_s=0):
                    pass
                return launcher.returncode, interruption
            except BaseException as error:
                if interruption is not None and not isinstance(error, KeyboardInterrupt):
                    raise
                interruption = error
                launcher.send_signal(signal.SIGINT)


def _relay(pipes: selectors.BaseSelector, *, wait_s: float) -> bool:
    """Returns whether there was anything to read."""
    ready = pipes.select(wait_s)
    for key, _ in ready:
        if not key.data.copy_from(key.fd):
            pipes.unregister(key.fd)
    return bool(ready)


class _Relay:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def copy_from(self, pipe: int) -> bool:
        """Returns whether more may come."""
        chunk = os.read(pipe, 1 << 16)
        self._stream.write(self._decoder.decode(chunk))
        self._stream.flush()
        return bool(chunk)
