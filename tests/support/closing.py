"""Closes each kind of resource while other threads call it. It is run as misuse.py is."""

import contextlib
import sys
import threading
import time

import numpy as np

import cudamem as cm
from support.api_calls import World
from support.buffers import whole_pages
from support.misuse import harmless_calls, main

THREADS, MOST_CALLS = 2, 25


def race(trial, call, make, *, everything):
    """Close the receiver, or `everything` that the call is given, at some point in its calls."""
    held = trial.random.random() < 0.5
    trial.announce(f"{call} ({call.role}) closing {everything=} {held=}")
    world = World(trial.fixed)
    receiver = make(world)
    if not isinstance(receiver, type):
        world.own(receiver)
    arguments = call.good_arguments(world, lambda name: trial.random.random() < 0.7)
    started, closed = threading.Semaphore(0), threading.Event()
    pause = trial.random.choice([0, 0, 1e-5, 2e-4])

    def work():
        # Two downloads into one array would be a race of the caller's own.
        own = {k: whole_pages(v.size) for k, v in arguments.items() if type(v) is np.ndarray}
        started.release()
        for _ in range(MOST_CALLS):
            last = closed.is_set()
            trial.attempt(call, receiver, arguments | own)
            if last:
                break

    def close():
        for _ in range(THREADS):
            started.acquire()
        time.sleep(pause)
        world.close_all() if everything else receiver.close()
        closed.set()

    threads = [threading.Thread(target=target) for target in [close] + [work] * THREADS]
    with cm.testing.hold(world.stream) if held else contextlib.nullcontext():
        for thread in threads:
            thread.start()
        closed.wait(0.005)  # a close may have to wait for a call that waits for the stream
    for thread in threads:
        thread.join()
    trial.clear_up(world)


def races(trial):
    # These are about their thread, or work on a raw address that only one call may be given.
    alone = {"capture", "adopt", "make_current", "hold", "fail"}
    calls = [call for call in harmless_calls() if call.name not in alone and call.is_possible]
    with trial.watching_for_leaks(calls):
        sys.setswitchinterval(1e-6)
        for call in calls:
            closable = call.role in ("method", "get", "set") and hasattr(call.owner, "close")
            for make in call.receivers:
                if closable and trial.chosen():
                    race(trial, call, make, everything=False)
                if call.parameters and trial.chosen():
                    race(trial, call, make, everything=True)
        sys.setswitchinterval(0.005)


if __name__ == "__main__":
    main(races)
