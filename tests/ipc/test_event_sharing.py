"""Interprocess events."""

import multiprocessing
import pickle
import weakref

import pytest
from support import run_script
from support.sharing import follow_then_lead

import cudamem as cm

TIMEOUT = 60  # seconds; only a failing test waits this long


def test_two_processes_wait_for_each_other():
    def answer():
        assert pipe.poll(TIMEOUT)
        return pipe.recv()

    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    child = spawn.Process(target=follow_then_lead, args=(theirs,), daemon=True)
    stream, event = cm.Stream(), cm.Event(interprocess=True)
    child.start()
    theirs.close()
    pipe.send(event.ipc_handle())
    assert answer() == (event.device.uuid, True)
    with cm.testing.hold(stream):
        event.record(stream)
        pipe.send("recorded")
        assert answer() is False
    stream.synchronize()
    assert answer() == "recorded"
    assert event.query() is False
    pipe.send("seen")
    event.synchronize()
    child.join(TIMEOUT)
    assert child.exitcode == 0


def test_it_opens_in_the_exporting_process_too_and_outlives_close():
    stream, event = cm.Stream(), cm.Event(interprocess=True)
    handle = pickle.loads(pickle.dumps(event.ipc_handle()))
    assert {handle} == {event.ipc_handle()}
    assert event.device.uuid in repr(handle)
    opened = handle.open(0)
    with cm.testing.hold(stream):
        event.record(stream)
        event.close()
        assert not opened.query()
    opened.synchronize()
    for _ in range(2):
        with pytest.raises(ValueError, match="closed"):
            handle.open()
        opened.close()
        event = None


def test_a_handle_keeps_its_event_alive():
    event = cm.Event(interprocess=True)
    alive, handle = weakref.ref(event), event.ipc_handle()
    del event
    assert handle.open().query()
    del handle
    assert alive() is None


def test_only_an_open_interprocess_event_has_one():
    with pytest.raises(ValueError, match="interprocess=True"):
        cm.Event().ipc_handle()
    with cm.Event(interprocess=True) as event:
        event.ipc_handle()
    with pytest.raises(ValueError, match="closed"):
        event.ipc_handle()


def test_a_handle_of_another_format_or_gpu_is_refused():
    make, (version, raw, uuid, _, number) = cm.Event(interprocess=True).ipc_handle().__reduce__()
    with pytest.raises(ValueError, match="format 2"):
        make(version + 1, "anything")
    with pytest.raises(ValueError, match="damaged"):
        make(version, raw[1:], uuid, b"elsewhere", number)
    with pytest.raises(ValueError, match="cannot see"):
        make(version, raw, "another-gpu", b"elsewhere", number).open()


@pytest.mark.sim
def test_the_device_is_found_by_its_uuid():
    script = """
        import pickle, sys
        from support import run_script
        event = cm.Event(1, interprocess=True)
        sent = pickle.dumps(event.ipc_handle())
        print(run_script(f"import pickle; print(pickle.loads({sent}).open().device.ordinal)"))
    """
    assert run_script(script, CUDAMEM_SIM_DEVICES=2).split() == ["1"]


@pytest.mark.sim
def test_a_failed_export_can_be_tried_again():
    event = cm.Event(interprocess=True)
    with cm.testing.fail("cuIpcGetEventHandle"), pytest.raises(cm.CudaError, match="exporting"):
        event.ipc_handle()
    assert event.ipc_handle().open().handle == event.handle
