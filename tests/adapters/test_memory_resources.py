"""cuda.core and RMM allocate from cudamem, through a memory resource each."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, random_bytes, run_script
from support.buffers import assert_same, is_stuck, settle
from support.memory_resources import Core, Rmm

import cudamem as cm

pytestmark = pytest.mark.gpu

DATA = random_bytes(MIB)


@pytest.fixture(params=[Core, Rmm])
def library(request, pool):
    made = request.param()
    yield made
    cm.uninstall(made.name)
    gc.collect()


@pytest.fixture
def installed(library, pool):
    cm.install(library.name, pool=pool)


def view(library, buffer):
    class Exporter:
        def __init__(self):
            self.__cuda_array_interface__ = {
                "shape": (buffer.size,),
                "typestr": "|u1",
                "data": (library.address(buffer), False),
                "version": 3,
            }

    return cm.asbuffer(Exporter())


def filled(library, data):
    buffer = library.allocate(data.size)
    view(library, buffer).copy_from(data)
    settle()
    return buffer


def test_by_owner_counts_a_buffer_until_it_is_dropped(library, pool, installed):
    buffer = library.allocate(1000)
    assert pool.stats().by_owner == {library.name: 1000}
    assert library.address(buffer) % 256 == 0
    del buffer
    assert pool.stats().allocations == 0


def test_empty_buffers_take_nothing(library, pool, installed):
    buffers = [library.allocate(0), library.allocate(0)]
    assert [buffer.size for buffer in buffers] == [0, 0]
    assert pool.stats().allocations == 0


def test_a_stream_reuses_its_own_memory_at_once(library, installed):
    stream = cm.Stream()
    theirs = library.wrap(stream)
    first = library.address(library.allocate(MIB, theirs))
    with cm.testing.hold(stream):
        for _ in range(3):
            assert library.address(library.allocate(MIB, theirs)) == first


def test_memory_waits_for_the_stream_that_it_was_freed_on(library, installed):
    stream, other = cm.Stream(), cm.Stream()
    theirs = library.wrap(stream)
    library.allocate(MIB)
    settle()
    with cm.testing.hold(stream):
        freed = library.allocate_and_free(MIB, library.wrap(other), theirs)
        successor = library.allocate(MIB, library.wrap(other))
        # The same bytes would do, if their new stream were made to wait for the held one.
        overlaps = abs(library.address(successor) - freed) < MIB
        assert not overlaps or is_stuck(other)


def test_exhaustion_raises_the_librarys_usual_error(library, pool, installed):
    pool.max_size = 64 * MIB
    with pytest.raises(library.error, match="limit is 64"):
        library.allocate(65 * MIB)
    assert library.allocate(MIB).size == MIB


def test_buffers_outlive_install_and_uninstall_which_can_be_repeated(library, pool):
    devices = range(cm.device_count())
    own, before = [library.resource(device) for device in devices], filled(library, DATA)
    cm.install(library.name, pool=pool)
    cm.install(library.name, pool=pool)
    assert all(library.resource(device) is not own[device] for device in devices)
    during = filled(library, DATA + 1)
    cm.uninstall(library.name)
    cm.uninstall(library.name)
    assert all(library.resource(device) is own[device] for device in devices)
    after = filled(library, DATA + 2)
    assert pool.stats().by_owner == {library.name: MIB}
    for n, buffer in enumerate([before, during, after]):
        assert_same(view(library, buffer).to_host(), DATA + n)
    del during
    settle()
    assert pool.stats().allocations == 0


def test_another_thread_may_free(library, pool, installed):
    buffers = [library.allocate(MIB)]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(buffers.clear).result()
    assert pool.stats().allocations == 0


def test_buffers_may_live_until_exit(library):
    run_script(f"""
        from support.memory_resources import {type(library).__name__} as Library
        cm.install(Library.name)
        cycle = [Library().allocate(1000)]
        cycle.append(cycle)
        assert cm.get_pool().stats().by_owner == {{Library.name: 1000}}
    """)


@pytest.mark.parametrize("library", [Core], indirect=True)
class TestCudaCore:
    def test_a_buffer_is_filled_copied_and_exported(self, library, pool, installed):
        stream = library.device.create_stream()
        buffer = library.allocate(1000, stream)
        buffer.fill(7, stream=stream)
        twin = buffer.copy_to(stream=stream)
        stream.sync()
        assert (twin.device_id, twin.is_device_accessible, twin.is_host_accessible) == (0, 1, 0)
        assert pool.stats().by_owner == {"cuda.core": 2000}
        assert cm.from_dlpack(twin).to_host().tobytes() == bytes([7]) * 1000

    def test_each_thread_installs_for_itself(self, library, pool, installed):
        def owners():
            buffer = Core().allocate(1000)
            return pool.stats().by_owner.get("cuda.core", 0) // buffer.size

        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(owners).result() == 0
            thread.submit(cm.install, "cuda.core", pool=pool).result()
            assert thread.submit(owners).result() == 1

    def test_wrong_arguments_are_refused(self, library, installed):
        with pytest.raises(TypeError, match="stream must be"):
            library.resource(0).allocate(1000, stream=None)
        with pytest.raises(ValueError, match="not a live allocation"):
            library.resource(0).deallocate(4096, 1000, stream=library.device.default_stream)


@pytest.mark.parametrize("library", [Rmm], indirect=True)
def test_an_rmm_buffer_is_copied_and_resized(library, pool, installed):
    buffer = library.module.DeviceBuffer.to_device(DATA)
    twin = buffer.copy()
    twin.resize(2 * MIB)
    assert pool.stats().by_owner == {"rmm": 3 * MIB}
    assert_same(np.asarray(twin.copy_to_host())[:MIB], DATA)
