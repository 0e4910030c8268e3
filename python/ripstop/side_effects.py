"""Side effects that one worker should complete, whoever dies."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from ripstop import session


@contextmanager
def once(name: str) -> Iterator[bool]:
    """Gives True to one worker, while the others wait. If that one dies, the next gets True.

    After the block has been completed, all get False for that name until the job is started
    again. Outside a job's workers it always gives True. Hosts that do not share their run folder
    each have one worker that gets True.

    Example:
        with ripstop.once(f"upload {step.index}") as mine:
            if mine:
                upload(model)
    """
    if not session.has_peers():
        yield True
        return
    key = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    marker = session.current().scratch_file(key)
    with marker.open("ab") as file:
        # A record lock, because it does not pass to processes that the block forks.
        fcntl.lockf(file, fcntl.LOCK_EX)
        mine = marker.stat().st_size == 0
        yield mine
        if mine:
            file.write(b"done\n")
