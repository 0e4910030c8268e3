"""`fit(workers=N)` in a plain script or a notebook: the launcher, and the script that it runs."""

import json
import os
import signal
import sys
import threading
import warnings

FINAL_STATE = "driver-state"


def launch() -> None:
    from ripstop import cli

    cargo, workers, directory, settings = sys.argv[1:]
    os.set_inheritable(int(cargo), False)
    threading.Thread(target=_stop_without_caller, daemon=True).start()
    script = [__file__, f"/proc/{os.getpid()}/fd/{cargo}", settings]
    sys.exit(cli.main(["run", "-n", workers, f"--dir={directory}", *script]))


def _stop_without_caller() -> None:
    os.read(0, 1)  # The caller holds the other end, and never writes.
    os.kill(os.getpid(), signal.SIGTERM)


def _work(cargo: str, settings: str) -> None:
    callers = json.loads(settings)
    sys.path[:], sys.argv[:] = callers["path"], callers["argv"]
    sys.modules["__main__"].__file__ = callers["file"]

    import torch

    from ripstop import session, shipping

    torch.set_default_dtype(getattr(torch, callers["dtype"].removeprefix("torch.")))
    warnings.filterwarnings("ignore", "Seems like `optimizer.step")
    trainer, arguments = shipping.unpack(cargo)
    trainer.fit(**arguments)
    if session.is_leader():
        session.current().worker.export_tensors(FINAL_STATE, trainer.job._carried.capture())


if __name__ == "__main__":
    _work(*sys.argv[1:])
