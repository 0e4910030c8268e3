"""`python tensorflow_checks RANKS THREADS MODULE...` runs each `check_` function on every rank.

The ranks are forks of this process, which imports TensorFlow once and never starts it.
"""

import faulthandler
import importlib
import multiprocessing
import os
import sys

from ripstop.compat import aliases

CHECK_LIMIT_S = 100


def run_rank(rank, size, threads, checks):
    os.environ.update(
        OMPI_COMM_WORLD_RANK=str(rank),
        OMPI_COMM_WORLD_SIZE=str(size),
        OMPI_COMM_WORLD_LOCAL_SIZE=str(size),
        PMIX_NAMESPACE=f"tensorflow-checks-{os.getppid()}",
    )
    import horovod.tensorflow as hvd
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(threads)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd.init()
    for check in checks:
        faulthandler.dump_traceback_later(CHECK_LIMIT_S, exit=True)
        check(rank, size)
        if rank == 0:
            print("passed", check.__name__, flush=True)
    hvd.shutdown()


def main(size, threads, *modules):
    aliases.add()
    members = [item for name in modules for item in vars(importlib.import_module(name)).items()]
    checks = [check for name, check in members if name.startswith("check_")]
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=run_rank, args=(rank, int(size), int(threads), checks)
        )
        for rank in range(int(size))
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


main(*sys.argv[1:])
