"""A second process that runs what a test sends it."""

import multiprocessing
import os
import textwrap
import time
import warnings

import numpy as np
import pytest

import cudamem as cm
from cudamem.ipc import server


def _serve(pipe):
    warnings.simplefilter("error")
    names = {}
    while (request := pipe.recv()) is not None:
        source, values = request
        names.update(values, cm=cm, np=np, os=os)
        try:
            try:
                code = compile(source, "<test>", "eval")
            except SyntaxError:
                code = compile(source, "<test>", "exec")
            pipe.send((eval(code, names), None))
        except Exception as error:
            pipe.send((None, error))


class Peer:
    """Call it with source, and values for its names. Names last from one call to the next."""

    def __init__(self):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, source, **values):
        self._pipe.send((textwrap.dedent(source).strip(), values))
        assert self._pipe.poll(60), "the other process did not answer"
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def forget(self):
        """Drop everything, and check that nothing was done out of order."""
        self("globals().clear()")
        self("import gc; gc.collect(); cm.Device(0).synchronize()")
        assert self("cm.testing.is_simulated() and cm.testing.races()") in (False, [])

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.process.is_alive():
            self._pipe.send(None)
            self.process.join(20)
        self.kill()
        self._pipe.close()


def eventually(condition):
    """Whether `condition` comes true, given time for another process's messages to be served."""
    for _ in range(2000):
        if condition():
            return True
        time.sleep(0.005)
    return False


def is_empty(pool):
    return eventually(lambda: pool.stats().allocations == 0)


def open_files():
    return len(os.listdir("/proc/self/fd"))


_shared = []


@pytest.fixture
def other():
    """One process for all tests, since each costs a second on a GPU. It ends with ours."""
    if not _shared or not _shared[0].process.is_alive():
        _shared[:] = [Peer()]
    yield _shared[0]
    _shared[0].forget()
    # Its leases end a moment after it lets go, and the check for leaks must come after that.
    assert eventually(lambda: not leases())


def leases():
    """How many leases this process has out."""
    peers = list(server._server._peers.values()) if server._server else []
    return sum(len(peer.leases) for peer in peers)
