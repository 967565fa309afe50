"""Callbacks at exit, after fork, without threads, and wherever a fault would hold the GIL."""

from support import run_python, run_script

CONTENDING = """
import ctypes, sys, threading
from support import rawcuda

stream, other, stop = cm.Stream(), cm.Stream(), threading.Event()
keeping_the_gil = ctypes.PyDLL(rawcuda.library_path())
sys.setswitchinterval(1e-5)

def pester():
    while not stop.is_set():
        assert keeping_the_gil.cuStreamQuery(ctypes.c_void_p(other.handle)) in (0, 600)
        other.record().query()

thread = threading.Thread(target=pester)
thread.start()
try:
    futures = [(stream.on_done if n % 20 else stream.launch_host_function)(n.__index__)
               for n in range(10_000)]
    print([future.result(30) for future in futures] == list(range(10_000)))
finally:
    stop.set()
"""

CROWDING = """
import time
from support import rawcuda

handle = rawcuda.driver().create_stream()
stream = cm.Stream.borrow(handle, owner=object())
buffers = [cm.DeviceBuffer(8) for _ in range(5000)]
for buf in buffers:
    buf.record_stream(stream)
future = stream.launch_host_function(lambda: time.sleep(0.05) or "finished")
buffers.clear()  # each destructor records an event, until the stream's queue is full
print(future.result(30))
"""

NO_THREADS = """
import functools, threading, weakref
stream = cm.Stream()
start = threading.Thread.start

def refuse(thread):
    raise RuntimeError("can't start new thread")

for queue in (stream.on_done, stream.launch_host_function):
    function = functools.partial(int)  # without a GIL, only a collection frees a lambda here
    alive, threading.Thread.start = weakref.ref(function), refuse
    try:
        queue(function)
    except RuntimeError as error:
        print(error)
    del function
    threading.Thread.start = start
    assert alive() is None and stream.query()
    assert queue(lambda: 2).result(20) == 2
"""

LEAVING = """
import atexit, threading, time

@atexit.register
def too_late():
    for late in (lambda: done.on_done(int), pending.result):
        try:
            late()
        except RuntimeError as error:
            assert "exiting" in str(error)
        else:
            raise AssertionError("it worked")
    hold.__exit__(None, None, None)
    stuck.synchronize()  # the host function no longer stops it

done, busy, stuck = cm.Stream(), cm.Stream(), cm.Stream()
started, hold = threading.Event(), cm.testing.hold(stuck)

def churn():
    while True:
        busy.on_done(started.set).result()

threading.Thread(target=churn, daemon=True).start()
started.wait()
done.on_done(lambda: (time.sleep(0.01), print("finished")))
done.synchronize()
hold.__enter__()
stuck.on_done(lambda: print("never"))
pending = stuck.launch_host_function(lambda: print("never"))
"""

FORKING = """
import asyncio, os, sys, warnings
warnings.filterwarnings("ignore", category=DeprecationWarning)  # for forking beside threads
stream, event = cm.Stream(), cm.Event()
failed = stream.on_done(lambda: 1 / 0)
stream.on_done(int).result()
with cm.testing.hold(stream):
    pending = stream.launch_host_function(lambda: 1)
    if os.fork() == 0:
        for use in (pending.result, lambda: stream.on_done(int),
                    lambda: stream.launch_host_function(int),
                    lambda: asyncio.run(asyncio.wait_for(stream, 20)),
                    lambda: asyncio.run(asyncio.wait_for(event, 20))):
            try:
                use()
            except cm.CudaError as error:
                print("fork" in str(error))
        sys.exit(0)
    assert os.wait()[1] == 0
assert pending.result() == 1 and failed.exception()
"""


class TestTheGil:
    def test_ten_thousand_finish_while_another_thread_calls_the_driver_holding_it(self):
        assert run_script(CONTENDING, timeout=60) == "True\n"

    def test_destructors_release_it_while_a_host_function_is_pending(self):
        assert run_script(CROWDING, timeout=60) == "finished\n"


class TestProcesses:
    def test_a_thread_that_cannot_start_raises_and_leaks_nothing(self):
        assert run_script(NO_THREADS) == "can't start new thread\n" * 2

    def test_exit_runs_what_has_finished_and_warns_of_the_rest(self):
        done = run_python("-c", "import cudamem as cm" + LEAVING)
        assert (done.returncode, done.stdout) == (0, "finished\n")
        assert "dropped at exit: 2 never ran." in done.stderr
        assert "Traceback" not in done.stderr

    def test_a_failure_that_is_still_held_at_exit_is_reported(self):
        script = """
            import sys
            sys.stderr = sys.stdout
            stream = cm.Stream()
            kept = stream.on_done(lambda: 1 / 0)
            stream.synchronize()
        """
        assert run_script(script).count("ZeroDivisionError") == 1

    def test_a_forked_child_gets_errors_that_name_fork(self):
        assert run_script(FORKING).split() == ["True"] * 5


def test_a_failing_done_callback_is_printed_even_where_warnings_are_errors():
    script = """if 1:
        import sys, threading, cudamem as cm
        stream, added = cm.Stream(), threading.Event()
        stream.on_done(added.wait).add_done_callback(lambda future: sys.exit("lost?"))
        added.set()
        stream.on_done(int).result(20)
    """
    assert "SystemExit: lost?" in run_python("-W", "error", "-c", script).stderr
