"""Callbacks that are running, due or still pending when the interpreter exits."""

import textwrap

import numpy as np
import pytest
from support import run_python

PRELUDE = """
import atexit, os, signal, sys, threading, time
import cudamem as cm, cudamem.testing

stream, other, begun = cm.Stream(), cm.Stream(), threading.Event()
other.on_done(int).result()

def be_impatient():
    if shutdown := sys.modules.get("cudamem.runtime.callbacks.shutdown"):
        shutdown._PATIENCE_SECONDS = 0.3

def outlast_the_main_thread(seconds):
    begun.set()
    threading.main_thread().join()
    time.sleep(seconds)

def hold_for_good(held):
    global hold
    hold = cm.testing.hold(held, timeout=600)
    hold.__enter__()
"""


def leave(source, *arguments):
    """Return the words that a program prints, and its errors."""
    done = run_python("-c", PRELUDE + textwrap.dedent(source), *arguments, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


def test_a_slow_one_finishes_with_the_gpu_and_so_do_those_behind_it(tmp_path):
    source = """
        import asyncio
        def save():
            outlast_the_main_thread(2.5)
            buf = cm.DeviceBuffer.full(3, 7, "int32", stream=other)
            sys.stdout.write(f"{other.on_done(lambda: buf.to_host().sum()).result()} ")
            asyncio.run(asyncio.wait_for(other, 20))
            cm.save(sys.argv[1], buf)
            stream.on_done(lambda: sys.stdout.write("follow-up "))
        stream.on_done(save)
        stream.on_done(lambda: sys.stdout.write("behind "))
        begun.wait()
    """
    words, errors = leave(source, tmp_path / "x.npy")
    assert (sorted(words), errors) == (["21", "behind", "follow-up"], "")
    assert np.load(tmp_path / "x.npy").tolist() == [7, 7, 7]


def test_a_slow_host_function_finishes_before_its_stream_goes_on():
    source = """
        pin, buf = cm.PinnedHostBuffer.zeros(1), cm.DeviceBuffer.zeros(1, stream=stream)
        host = pin.numpy()
        stream.launch_host_function(lambda: outlast_the_main_thread(2.5) or host.fill(9))
        buf.copy_from_async(pin)
        stream.launch_host_function(lambda: print("next"))
        stream.on_done(lambda: print(buf.to_host()[0]))
        begun.wait()
    """
    assert leave(source) == (["next", "9"], "")


def test_the_programs_exit_handlers_come_after_it():
    source = """
        stream.on_done(lambda: outlast_the_main_thread(0.3) or print("callback"))
        atexit.register(lambda: print("handler") or stream.on_done(lambda: print("last")))
        begun.wait()
    """
    assert leave(source) == (["callback", "handler", "last"], "")


def test_it_may_wait_for_an_exit_handler_or_a_working_thread():
    source = """
        be_impatient()
        stop, written = threading.Event(), threading.Event()
        atexit.register(stop.set)
        write = lambda: stop.wait() and (time.sleep(2.5), written.set())
        threading.Thread(target=write, daemon=True).start()
        stream.on_done(lambda: print(stop.wait(), written.wait()))
    """
    assert leave(source) == (["True", "True"], "")


def test_one_that_waits_for_a_dropped_one_is_told_and_finishes():
    source = """
        be_impatient()
        hold_for_good(other)
        pending = other.on_done(lambda: print("never"))
        stream.on_done(lambda: print(begun.set() or pending.exception()))
        begun.wait()
    """
    words, errors = leave(source)
    assert " ".join(words) == "the callback was dropped: the interpreter is exiting"
    assert "dropped at exit: 1 never ran." in errors


@pytest.mark.parametrize("queue", ["on_done", "launch_host_function"])
def test_one_that_nobody_can_wake_is_given_up(queue):
    source = f"""
        be_impatient()
        stream.{queue}(lambda: begun.set() or threading.Event().wait())
        stream.on_done(lambda: print("never"))
        begun.wait()
    """
    words, errors = leave(source)
    assert words == []
    assert "dropped at exit: 1 never ran and 1 did not finish." in errors


def test_ctrl_c_ends_the_wait_and_the_exit_handlers_still_run():
    source = """
        def endless():
            outlast_the_main_thread(0.5)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)
        stream.on_done(endless)
        atexit.register(print, "handler")
        begun.wait()
    """
    words, errors = leave(source)
    assert words == ["handler"]
    assert "dropped at exit: 1 did not finish." in errors
    assert "Traceback" not in errors


def test_an_endless_chain_is_ended():
    source = """
        def poll():
            time.sleep(0.01)
            stream.on_done(poll)
        poll()
    """
    assert "dropped at exit: 1 never ran." in leave(source)[1]


def test_a_cancelled_one_is_no_loss():
    source = """
        hold_for_good(stream)
        print(stream.on_done(int).cancel(), stream.launch_host_function(int).cancel())
    """
    assert leave(source) == (["True", "True"], "")


def test_a_forked_worker_process_waits_too():
    source = """if 1:
        import multiprocessing, threading, time
        def work():
            import cudamem as cm
            begun = threading.Event()
            cm.Stream().on_done(lambda: begun.set() or time.sleep(0.3) or print("saved"))
            begun.wait()
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    done = run_python("-c", source)
    assert (done.stdout, done.stderr) == ("saved\n", "")
