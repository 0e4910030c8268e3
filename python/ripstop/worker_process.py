"""The process that `ripstop run` starts. It imports torch once, and forks each worker."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ripstop import _core, runs
from ripstop.errors import Dismissed, JobFailed, MismatchError


def main(prepare: Callable[[Path], None]) -> None:
    """Each worker calls `prepare` with the script's path before it runs that."""
    # Held back until a worker can act on it. The fork server never does.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    _preload()
    worker_id = _core.serve_forks(os.fork)
    if worker_id is None:
        _core.exit_before_leak_checks(0)
    else:
        os.environ["RIPSTOP_WORKER"] = str(worker_id)
        status = 0
        try:
            with suppress(Dismissed, JobFailed):  # The launcher says why.
                _work(prepare)
        except BaseException as error:
            status = _status_after(error)
            raise
        finally:
            # Collecting what was frozen would take a second, and extensions would call it a leak.
            _core.exit_before_leak_checks(status)


def _status_after(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code if isinstance(code, int) else int(code is not None)


def _preload() -> None:
    gc.disable()
    import torch._dynamo  # noqa: F401  (torch.optim would load it in every worker)

    import ripstop.trainer  # noqa: F401

    # The collector would otherwise write to these objects, and so copy their pages.
    gc.freeze()
    gc.enable()


def _work(prepare: Callable[[Path], None]) -> None:
    from ripstop import devices, randomness, session

    worker = _core.Worker.from_agent()
    assert worker is not None
    del os.environ["RIPSTOP_LINK"]
    worker.leave_on(signal.SIGTERM)  # A handler in Python would not run while it waits to join.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    membership = session.Session(worker, Path(os.environ[runs.DIRECTORY_VARIABLE]))
    session.begin(membership)
    randomness.seed_process(worker.seed)
    try:
        devices.assign(worker.slot)
        prepare(Path(sys.argv[1]).resolve())
        _run_script()
        if membership.in_own_process():
            membership.finish()
    except (Dismissed, JobFailed):
        raise
    except BaseException as error:
        if not membership.in_own_process():
            raise
        membership.fail(*_describe(error))
        sys.exit(1)


def _run_script() -> None:
    """As `python script.py` would."""
    del sys.argv[0]
    script = Path(sys.argv[0]).absolute()
    sys.path.insert(0, str(script.resolve().parent))
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(script)
    try:
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), module.__dict__)
    except SystemExit as request:
        if isinstance(request, Dismissed) or request.code not in (None, 0):
            raise


def _describe(error: BaseException) -> tuple[_core.FaultKind, str, str]:
    from ripstop.devices import advice_for

    if advice := advice_for(error):
        error.add_note(advice)
    if isinstance(error, MismatchError):
        return _core.FaultKind.MISMATCH, str(error), ""
    if isinstance(error, SystemExit):
        return _core.FaultKind.EXIT, f"the script called sys.exit({error.code!r})", ""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    summary = f"{type(error).__name__}: {error}".splitlines()[0] + (f" {advice}" if advice else "")
    details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return _core.FaultKind.EXCEPTION, summary, details
