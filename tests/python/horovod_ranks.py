"""Ranks of a Horovod job that stay up and run one test's body after another."""

import os
import secrets
import traceback

import pytest
import torch

import ripstop.compat.horovod.torch as hvd
from ranks import _CONTEXT, TIME_LIMIT_S


def _serve(rank, hosts, job, environment, pipe):
    os.environ.update(
        environment,
        RIPSTOP_HOST=hosts[rank],
        PMIX_NAMESPACE=job,
        OMPI_COMM_WORLD_RANK=str(rank),
        OMPI_COMM_WORLD_SIZE=str(len(hosts)),
    )
    torch.set_num_threads(1)
    while call := pipe.recv():
        function, arguments = call
        try:
            hvd.init()
            pipe.send((getattr(function, "body", function)(rank, len(hosts), *arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
            return
    hvd.shutdown()


class Ranks:
    """`hosts` has a letter for each rank: the host that it claims."""

    def __init__(self, hosts, **environment):
        self.hosts = hosts
        self.processes = []
        self._environment = environment
        self._pipes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self._pipes = [], []

    def begin(self, function, *arguments):
        """Calls `function(rank, size, *arguments)` on each rank, after `init`."""
        job = secrets.token_hex(8)
        for rank in range(len(self.processes), len(self.hosts)):
            ours, theirs = _CONTEXT.Pipe()
            setting = rank, self.hosts, job, self._environment, theirs
            self.processes.append(_CONTEXT.Process(target=_serve, args=setting))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        for pipe in self._pipes:
            pipe.send((function, arguments))

    def results(self, ranks=None):
        answers = []
        for rank in range(len(self.hosts)) if ranks is None else ranks:
            pipe = self._pipes[rank]
            try:
                answers.append(pipe.recv() if pipe.poll(TIME_LIMIT_S) else (None, f"{rank} hangs"))
            except EOFError:
                answers.append((None, f"rank {rank} died"))
        if failures := [failure for _, failure in answers if failure]:
            self.__exit__()  # The next test gets new ones.
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for result, _ in answers]

    def run(self, function, *arguments):
        self.begin(function, *arguments)
        return self.results()


@pytest.fixture(scope="module", params=["aa", "aaa", "aba"])
def ranks(request):
    with Ranks(request.param) as running:
        yield running


def on_all_ranks(body):
    """Makes a test of `body(rank, size)`, for a module that has the fixture `ranks`."""

    def test(ranks):
        ranks.run(test)

    test.__module__, test.__name__, test.__qualname__ = body.__module__, *[body.__name__] * 2
    test.body = body
    return test
