"""The conventions that hold across the public classes, and options that no one class owns."""

import gc
import pickle
import re
import weakref

import numpy as np
import pytest
from cuda.bindings import driver, runtime
from support import KIB, MIB, ROOT
from support.kernels import HEADER, ONE, empty_kernel, entry, pointer_kernel

import cudamem as cm

PTX = HEADER + ".visible .global .u32 counter;\n" + entry("empty")
DATA = np.arange(4, dtype="uint8")


class Index:
    """An integer only by `__index__`."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


class Foreign:
    """A stream only by `__cuda_stream__`."""

    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


def each(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


def saved(**options):
    cm.save("data.npy", DATA)
    return cm.load("data.npy", **options)


def first_batch(loader):
    with loader:
        return next(iter(loader))


def captured():
    buf = cm.DeviceBuffer.unpooled(4, stream=cm.Stream())  # a graph lets go a moment late
    with cm.Graph.capture(buf.stream) as graph:
        buf.zero()
    return graph


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stream():
    with cm.Stream() as made:
        yield made
        gc.collect()
        cm.Device().synchronize()


@pytest.fixture
def spellings(stream):
    """Every way to name `stream`."""
    kinds = (int, Index, Foreign, driver.CUstream, runtime.cudaStream_t)
    return [stream, *(kind(stream.handle) for kind in kinds)]


# Each takes `stream=` and `device=`, and makes four bytes.
POOLED = {
    "DeviceBuffer": lambda **options: cm.DeviceBuffer(4, **options),
    "zeros": lambda **options: cm.DeviceBuffer.zeros(4, **options),
    "full": lambda **options: cm.DeviceBuffer.full(4, 1, "uint8", **options),
    "from_host": lambda **options: cm.DeviceBuffer.from_host(DATA, **options),
    "from_host_async": lambda **options: cm.DeviceBuffer.from_host_async(DATA, **options),
    "load": saved,
    "Loader": lambda **options: first_batch(cm.data.Loader(DATA, 4, **options)),
    "prefetch": lambda **options: first_batch(cm.data.prefetch([DATA], **options)),
}
MANAGED = {
    "ManagedBuffer": lambda **options: cm.ManagedBuffer(4, **options),
    "managed zeros": lambda **options: cm.ManagedBuffer.zeros(4, **options),
    "managed full": lambda **options: cm.ManagedBuffer.full(4, 1, "uint8", **options),
    "managed from_host": lambda **options: cm.ManagedBuffer.from_host(DATA, **options),
    "managed from_host_async": lambda **options: cm.ManagedBuffer.from_host_async(DATA, **options),
}
MAKERS = {**POOLED, **MANAGED, "unpooled": lambda **options: cm.DeviceBuffer.unpooled(4, **options)}


class TestStreams:
    @each(
        "make",
        {
            **MAKERS,
            "allocate": lambda stream: cm.get_pool().allocate(4, stream),
            "asbuffer": lambda stream: cm.asbuffer(cm.DeviceBuffer(4), stream=stream),
            "from_dlpack": lambda stream: cm.from_dlpack(cm.DeviceBuffer(4), stream=stream),
            "copy": lambda stream: cm.DeviceBuffer.zeros(4).copy(stream=stream),
            "variable": lambda stream: cm.Module.from_ptx(PTX).variable("counter", stream=stream),
        },
    )
    def test_a_new_buffer_takes_any_kind_as_its_own(self, make, stream, spellings):
        assert make(stream=None).stream == cm.Device().default_stream
        for spelling in spellings:
            assert make(stream=spelling).stream.handle == stream.handle

    def test_so_does_one_over_a_pointer(self, cuda, scope, stream, spellings):
        for spelling in spellings:
            borrowed = cm.DeviceBuffer.from_ptr(scope.memory(4), 4, stream=spelling, device=0)
            adopted = cm.DeviceBuffer.adopt(cuda.alloc(4), 4, stream=spelling, device=0)
            assert borrowed.stream.handle == adopted.stream.handle == stream.handle

    @each(
        "clear",
        {
            "zero": lambda buf, zeros, on: buf.zero(stream=on),
            "fill": lambda buf, zeros, on: buf.fill(0, stream=on),
            "memset": lambda buf, zeros, on: buf.memset(0, stream=on),
            "copy_from": lambda buf, zeros, on: buf.copy_from(zeros, stream=on),
            "copy_to": lambda buf, zeros, on: zeros.copy_to(buf, stream=on),
            "copy_from_async": lambda buf, zeros, on: buf.copy_from_async(zeros, stream=on),
            "copy_to_async": lambda buf, zeros, on: zeros.copy_to_async(buf, stream=on),
            "raw memset": lambda buf, zeros, on: cm.memset(buf.ptr, 0, 4, stream=on),
            "raw memcpy": lambda buf, zeros, on: cm.memcpy(buf.ptr, zeros.ptr, 4, stream=on),
        },
    )
    def test_work_goes_to_any_kind(self, clear, stream, spellings):
        """Only work on that very stream is put off by capturing it."""
        buf, zeros = cm.DeviceBuffer.unpooled(4), cm.DeviceBuffer.unpooled(4)
        zeros.zero()
        for spelling in spellings:
            buf.memset(1)
            with cm.Graph.capture(spelling) as graph:
                clear(buf, zeros, spelling)
            assert buf.to_host().tolist() == [1] * 4
            graph.launch(spelling)
            assert buf.to_host().tolist() == [0] * 4

    @each(
        "mark",
        {
            "Event.record": lambda event, side, on: event.record(on),
            "Stream.wait": lambda event, side, on: (side.wait(on), side.record(event)),
            "Stream.borrow": lambda event, side, on: cm.Stream.borrow(on).record(event),
        },
    )
    def test_events_follow_any_kind(self, mark, spellings):
        event, side = cm.Event(), cm.Stream()
        for spelling in spellings:
            with cm.testing.hold(spelling):
                mark(event, side, spelling)
                assert not event.query()
            event.synchronize()

    def test_a_kernel_runs_on_any_kind(self, stream, spellings):
        kernel, buf, side = pointer_kernel(1), cm.DeviceBuffer.zeros(4), cm.Stream()
        for spelling in spellings:
            with cm.testing.hold(stream):
                kernel.launch(ONE, buf, stream=spelling)
                buf.zero(side)
                assert not any(side.query() for _ in range(3))
            side.synchronize()


class TestDevices:
    @each(
        "make",
        {
            **MAKERS,
            "Stream": cm.Stream,
            "Event": cm.Event,
            "MemPool": cm.MemPool,
            "get_pool": cm.get_pool,
            "DriverMemPool": cm.DriverMemPool,
            "default": cm.DriverMemPool.default,
            "from_ptx": lambda device: cm.Module.from_ptx(PTX, device=device),
            "from_bytes": lambda device: cm.Module.from_bytes(PTX.encode(), device=device),
        },
    )
    def test_is_a_device_or_an_ordinal(self, make):
        for spelling in (None, 0, np.int8(0), Index(0), cm.Device(0)):
            assert make(device=spelling).device == cm.Device(0)
        with pytest.raises(ValueError, match="device"):
            make(device=cm.device_count())

    @each("make", POOLED)
    def test_memory_comes_from_the_pool_given(self, make, pool):
        buf = make(pool=pool)
        assert buf.pool is pool
        assert pool.stats().used_current >= buf.nbytes == 4


class TestIntegers:
    def test_in_buffers(self):
        buf = cm.DeviceBuffer.zeros((Index(2), Index(4)))
        buf[Index(1)][Index(1) : Index(3) : Index(1)].memset(Index(7))
        cm.memset(Index(buf.ptr), Index(5), Index(1))
        cm.memcpy(Index(buf.ptr + 1), Index(buf.ptr), Index(1))
        assert buf.reshape(Index(8)).to_host().tolist() == [5, 5, 0, 0, 0, 7, 7, 0]
        assert cm.pointer_info(Index(buf.ptr)).device_ptr == buf.ptr
        assert cm.DeviceBuffer.from_ptr(Index(buf.ptr), Index(4), owner=buf).ptr == buf.ptr
        assert cm.PinnedHostBuffer(Index(3)).shape == cm.ManagedBuffer(Index(3)).shape == (3,)

    def test_in_streams_and_kernels(self):
        assert cm.Stream(priority=Index(-1)).priority == -1
        config = cm.LaunchConfig(Index(2), (Index(3), Index(4)), Index(5), Index(2))
        assert config == cm.LaunchConfig(2, (3, 4), 5, 2)
        assert cm.LaunchConfig.covering(Index(65), Index(32), Index(8)) == cm.LaunchConfig(3, 32, 8)
        kernel = empty_kernel("u32")
        assert kernel.max_active_blocks(Index(32), Index(0)) == kernel.max_active_blocks(32)
        assert kernel.max_potential_block_size(Index(0), Index(64))[1] == 64
        kernel.launch(ONE, Index(1))

    def test_in_loaders(self):
        rows = cm.data.Rows(np.arange(16), shape=Index(2))
        numbers = {"seed": 3, "rank": 1, "world_size": 2, "prefetch": 1}
        batches = []
        for kind in (int, Index):
            options = {name: kind(number) for name, number in numbers.items()}
            loader = cm.data.Loader(rows, kind(2), shuffle=True, **options)
            loader.set_epoch(kind(5))
            batches.append(first_batch(loader).to_host().tolist())
        assert batches[0] == batches[1]
        assert len(cm.data.Tokens(np.arange(9), Index(4))) == 2
        assert len(list(cm.data.prefetch([DATA] * 3, depth=Index(1)))) == 3


@pytest.mark.parametrize("spell", [lambda size: f"{size / KIB} KiB", Index], ids=["text", "index"])
class TestSizes:
    @pytest.mark.parametrize("kind", [cm.MemPool, cm.DriverMemPool])
    def test_in_pools(self, kind, spell):
        sizes = {"max_size": 128 * MIB, "initial_size": 32 * MIB, "release_threshold": 64 * MIB}
        with kind(**{name: spell(size) for name, size in sizes.items()}) as pool:
            assert (pool.max_size, pool.release_threshold) == (128 * MIB, 64 * MIB)
            pool.trim_to(min_bytes_to_keep=spell(32 * MIB))
            assert pool.stats().reserved_current >= 32 * MIB
            pool.max_size, pool.release_threshold = spell(96 * MIB), spell(MIB)
            assert (pool.max_size, pool.release_threshold) == (96 * MIB, MIB)
            assert pool.allocate(spell(KIB)).nbytes == KIB

    def test_in_raw_calls(self, spell):
        buf = cm.DeviceBuffer.zeros(3 * KIB)
        cm.memset(buf.ptr, 1, spell(KIB))
        cm.memcpy(buf.ptr + KIB, buf.ptr, spell(KIB))
        assert buf.to_host().sum() == 2 * KIB

    def test_in_kernels(self, spell):
        kernel, size = empty_kernel(), 32 * KIB
        assert cm.LaunchConfig(1, 1, shared_mem=spell(size)).shared_mem == size
        blocks = kernel.max_active_blocks(32, shared_mem=spell(size))
        assert blocks == kernel.max_active_blocks(32, size) < kernel.max_active_blocks(32)
        best = kernel.max_potential_block_size(size)
        assert kernel.max_potential_block_size(shared_mem=spell(size)) == best
        assert kernel.max_potential_block_size(lambda block: spell(size)) == best


def advised(advice):
    buf = cm.ManagedBuffer(4)
    buf.advise(advice)
    return buf.read_mostly


def copied(kind):
    buf, result = cm.DeviceBuffer.from_host(DATA), np.zeros(4, "uint8")
    cm.memcpy(result.ctypes.data, buf.ptr, 4, kind=kind)
    return (result == DATA).all()


def shareable(handle_type):
    with cm.DriverMemPool(handle_type=handle_type) as pool:
        return pool.handle_type is cm.HandleType.POSIX_FILE_DESCRIPTOR


def accessible(access):
    with cm.MemPool() as pool:
        pool.set_access(0, access)
        return pool.access(0) is cm.Access.READ_WRITE


def capturing(mode):
    stream = cm.Stream()
    with cm.Graph.capture(stream, mode=mode):
        return stream.capture_status is cm.CaptureStatus.ACTIVE


def flagged(flags):
    device = cm.Device()
    former = device.flags
    device.set_flags(flags)
    found = device.flags
    device.set_flags(former)
    return cm.DeviceFlags.SCHED_YIELD in found


# Ours; cuda-python's, from the driver API and from the runtime API; and whether it takes effect.
FLAGS = [
    (
        cm.Advice.SET_READ_MOSTLY,
        driver.CUmem_advise.CU_MEM_ADVISE_SET_READ_MOSTLY,
        runtime.cudaMemoryAdvise.cudaMemAdviseSetReadMostly,
        advised,
    ),
    (cm.MemcpyKind.DEVICE_TO_HOST, runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost, copied),
    (
        cm.HandleType.POSIX_FILE_DESCRIPTOR,
        driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        runtime.cudaMemAllocationHandleType.cudaMemHandleTypePosixFileDescriptor,
        shareable,
    ),
    (
        cm.Access.READ_WRITE,
        driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        runtime.cudaMemAccessFlags.cudaMemAccessFlagsProtReadWrite,
        accessible,
    ),
    (
        cm.CaptureMode.RELAXED,
        driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        runtime.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed,
        capturing,
    ),
    (cm.DeviceFlags.SCHED_YIELD, driver.CUctx_flags.CU_CTX_SCHED_YIELD, flagged),
    (
        cm.DeviceAttribute.WARP_SIZE,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        runtime.cudaDeviceAttr.cudaDevAttrWarpSize,
        lambda attribute: cm.Device().attribute(attribute) == 32,
    ),
    (
        cm.FunctionAttribute.MAX_THREADS_PER_BLOCK,
        driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        lambda attribute: empty_kernel().attribute(attribute) == 1024,
    ),
    (
        cm.PoolAttribute.RELEASE_THRESHOLD,
        driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        runtime.cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold,
        lambda attribute: cm.DriverMemPool(release_threshold=MIB).attribute(attribute) == MIB,
    ),
    (
        cm.CacheConfig.PREFER_L1,
        driver.CUfunc_cache.CU_FUNC_CACHE_PREFER_L1,
        runtime.cudaFuncCache.cudaFuncCachePreferL1,
        lambda config: empty_kernel().set_cache_config(config) is None,  # it cannot be read back
    ),
    (
        cm.Attach.HOST,
        driver.CUmemAttach_flags.CU_MEM_ATTACH_HOST,
        lambda attach: not cm.ManagedBuffer.zeros(4, attach=attach).numpy().any(),
    ),
]


@pytest.mark.parametrize("row", FLAGS, ids=lambda row: type(row[0]).__name__)
def test_a_flag_is_an_enum_its_name_its_number_or_cuda_pythons(row):
    ours, *theirs, works = row
    for spelling in (ours, ours.name.lower(), Index(ours.value), *theirs):
        assert works(spelling), spelling
    with pytest.raises(ValueError, match=type(ours).__name__):
        works("no_such_name")


# How to make each, and one use of it.
RESOURCES = {
    "DeviceBuffer": (lambda: cm.DeviceBuffer(4), lambda buf: buf.zero()),
    "PinnedHostBuffer": (lambda: cm.PinnedHostBuffer(4), lambda buf: buf.numpy()),
    "ManagedBuffer": (lambda: cm.ManagedBuffer(4), lambda buf: buf.numpy()),
    "MemPool": (cm.MemPool, lambda pool: pool.allocate(4)),
    "DriverMemPool": (cm.DriverMemPool, lambda pool: pool.allocate(4)),
    "Device": (cm.Device, lambda device: device.synchronize()),
    "Stream": (cm.Stream, lambda stream: stream.synchronize()),
    "Event": (cm.Event, lambda event: event.record()),
    "Module": (lambda: cm.Module.from_ptx(PTX), lambda module: module.function("empty")),
    "Function": (empty_kernel, lambda kernel: kernel.launch(ONE)),
    "Graph": (captured, lambda graph: graph.launch()),
    "Loader": (lambda: cm.data.Loader(DATA, 2), list),
    "Prefetcher": (lambda: cm.data.prefetch([DATA]), list),
}
BORROWABLE = ["Device", "Stream", "Event", "Module", "Function", "DriverMemPool"]


class TestResources:
    @pytest.mark.parametrize("name", RESOURCES)
    def test_with_closes_it_for_good(self, name):
        make, use = RESOURCES[name]
        made = make()
        with pytest.raises(KeyError), made as entered:
            assert entered is made
            assert name.lower() in repr(made).lower() and "closed" not in repr(made)
            use(made)
            raise KeyError
        made.close()
        assert name.lower() in repr(made).lower() and "closed" in repr(made)
        for misuse in (use, type(made).__enter__):
            with pytest.raises(ValueError, match="closed"):
                misuse(made)

    @pytest.mark.parametrize("name", [n for n in RESOURCES if "Buffer" not in n and n != "Device"])
    def test_it_refuses_pickling(self, name):
        with RESOURCES[name][0]() as made, pytest.raises(TypeError, match="pickle"):
            pickle.dumps(made)

    @pytest.mark.parametrize("name", BORROWABLE)
    def test_a_borrower_keeps_the_owner_and_destroys_nothing(self, name):
        make, use = RESOURCES[name]
        with make() as original:
            assert type(original.handle) is int
            owner = Index(original.handle)
            watched = weakref.ref(owner)
            with type(original).borrow(Index(original.handle), owner=owner) as borrowed:
                del owner
                assert (type(borrowed), borrowed.handle) == (type(original), original.handle)
                use(borrowed)
                assert watched() is not None
            del borrowed
            use(original)
            cm.Device().synchronize()
            gc.collect()
            assert watched() is None


@pytest.mark.parametrize("option", ["portable", "mapped", "write_combined"])
@pytest.mark.parametrize("wanted", [False, True])
def test_every_pinned_constructor_takes_every_flag(option, wanted):
    kind, flag = cm.PinnedHostBuffer, cm.HostFlags[option.upper()]
    for make, argument in ((kind, 4), (kind.zeros, 4), (kind.from_host, DATA)):
        with make(argument, **{option: wanted}) as pin:
            assert (flag in pin.flags) == wanted
            assert (cm.DeviceBuffer.from_host(pin).to_host() == pin.numpy()).all()


@pytest.mark.parametrize("module", [cm, cm.data, cm.testing], ids=lambda module: module.__name__)
def test_the_manual_mentions_every_public_name(module):
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall(r"```.*?```|`.*?`", text, re.S))
    assert set(module.__all__) - set(re.findall(r"\w+", code)) == set()
