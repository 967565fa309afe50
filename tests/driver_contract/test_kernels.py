"""The driver's rules for modules, launches and occupancy, on a card of compute capability 9.0."""

import ctypes
import struct
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import pytest
from support.driver import finishes, function_of, kernel, launch, other_context, ptx
from support.rawcuda import Status

import cudamem as cm

pytestmark = pytest.mark.skipif(
    cm.Device(0).compute_capability != (9, 0), reason="the limits are those of an H100 or H200"
)

MAX_THREADS, MAX_DYNAMIC, CARVEOUT, CLUSTER_WIDTH, LARGE_CLUSTERS = 0, 8, 9, 11, 14
FIXED_CLUSTER = ".explicitcluster\n.reqnctapercluster 2, 1, 1"


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(c_uint)),
        ("count", c_uint),
    )


def config(grid, cluster=None, threads=32):
    attribute = (c_uint * 18)(4, 0, cluster or 0, 1, 1)
    return byref(Config((grid, 1, 1), (threads, 1, 1), 0, None, attribute, cluster is not None))


@pytest.fixture
def load(cuda, own):
    return lambda **parts: function_of(cuda, own.module(ptx(kernel(**parts))))


def attribute(cuda, function, number):
    return cuda.create("cuFuncGetAttribute", number, function, kind=c_int)


class TestModules:
    @pytest.mark.parametrize("image", [ptx("this is no kernel"), ptx(kernel())[:-3]])
    def test_bad_ptx_is_explained_in_the_log(self, cuda, image):
        log = ctypes.create_string_buffer(1024)
        options, values = (c_int * 2)(5, 6), (c_uint64 * 2)(ctypes.addressof(log), len(log))
        status = cuda.status("cuModuleLoadDataEx", byref(c_uint64()), image, 2, options, values)
        assert status == Status.INVALID_PTX
        assert b"line" in log.value

    def test_unknown_names(self, cuda, own):
        module, out = own.module(ptx(kernel())), byref(c_uint64())
        assert cuda.status("cuModuleGetFunction", out, module, b"other") == Status.NOT_FOUND
        assert cuda.status("cuModuleGetGlobal", out, 0, module, b"other") == Status.NOT_FOUND

    @pytest.mark.parametrize(
        ("declaration", "expected"),
        [
            (".global .align 4 .u32 v;", bytes(4)),
            (".global .align 2 .s16 v = -2;", struct.pack("h", -2)),
            (".global .align 4 .f32 v = 0f3FC00000;", struct.pack("f", 1.5)),
            (".const .align 4 .b8 v[4] = {1, 0x10};", b"\1\x10\0\0"),
        ],
    )
    def test_variables_are_device_memory(self, cuda, own, declaration, expected):
        module = own.module(ptx(".visible " + declaration, kernel()))
        address, size = c_uint64(), c_size_t()
        cuda.call("cuModuleGetGlobal", byref(address), byref(size), module, b"v")
        assert cuda.download(address.value, size.value) == expected
        cuda.upload(address.value, b"!")
        assert cuda.download(address.value, 1) == b"!"

    def test_name_and_parameters(self, cuda, load):
        parameters = ".param .u8 a, .param .u64 b, .param .f32 c, .param .align 8 .b8 d[24]"
        function, offset, size = load(parameters=parameters), c_size_t(), c_size_t()
        assert cuda.create("cuFuncGetName", function, kind=ctypes.c_char_p) == b"k"
        for index, expected in enumerate([(0, 1), (8, 8), (16, 4), (24, 24)]):
            cuda.call("cuFuncGetParamInfo", function, index, byref(offset), byref(size))
            assert (offset.value, size.value) == expected
        status = cuda.status("cuFuncGetParamInfo", function, 4, byref(offset), byref(size))
        assert status == Status.INVALID_VALUE

    def test_attributes(self, cuda, load):
        function = load(directives=".maxntid 64, 2, 1")
        found = [attribute(cuda, function, n) for n in (MAX_THREADS, MAX_DYNAMIC, CARVEOUT)]
        assert found == [128, 48 << 10, -1]
        cuda.call("cuFuncSetAttribute", function, CARVEOUT, 50)
        cuda.call("cuFuncSetCacheConfig", function, 1)
        assert attribute(cuda, function, CARVEOUT) == 50

    @pytest.mark.parametrize("change", [(MAX_THREADS, 32), (MAX_DYNAMIC, 1 << 20), (CARVEOUT, 101)])
    def test_attribute_that_cannot_be_set(self, cuda, load, change):
        assert cuda.status("cuFuncSetAttribute", load(), *change) == Status.INVALID_VALUE


class TestLaunches:
    @pytest.mark.parametrize(
        "shape",
        [
            {"grid": (0, 1, 1)},
            {"grid": (1, 1 << 16, 1)},
            {"block": (1, 1, 65)},
            {"block": (33, 32, 1)},
            {"shared": (48 << 10) + 1},
        ],
    )
    def test_beyond_the_limits(self, cuda, load, shape):
        assert launch(cuda, load(), **shape) == Status.INVALID_VALUE

    def test_more_shared_memory_on_request(self, cuda, load):
        function = load()
        cuda.call("cuFuncSetAttribute", function, MAX_DYNAMIC, 100_000)
        assert launch(cuda, function, block=(32, 32, 1), shared=100_000) == Status.SUCCESS

    def test_arguments_are_needed(self, cuda, load):
        function, value = load(parameters=".param .u64 a"), c_uint64()
        assert launch(cuda, function) == Status.INVALID_VALUE
        assert launch(cuda, function, arguments=byref(ctypes.pointer(value))) == Status.SUCCESS

    def test_function_belongs_to_its_context(self, cuda, load):
        function = load()
        with other_context(cuda):
            assert launch(cuda, function) == Status.INVALID_HANDLE

    @pytest.mark.parametrize(
        ("directives", "grid", "cluster", "expected"),
        [
            ("", 8, 8, Status.SUCCESS),
            ("", 3, 2, Status.INVALID_CLUSTER_SIZE),
            ("", 16, 16, Status.INVALID_CLUSTER_SIZE),
            (FIXED_CLUSTER, 4, None, Status.SUCCESS),
            (FIXED_CLUSTER, 3, None, Status.INVALID_CLUSTER_SIZE),
        ],
    )
    def test_clusters(self, cuda, load, directives, grid, cluster, expected):
        function = load(directives=directives)
        assert cuda.status("cuLaunchKernelEx", config(grid, cluster), function, 0, 0) == expected

    def test_cluster_in_the_code_cannot_be_changed(self, cuda, load):
        function = load(directives=FIXED_CLUSTER)
        assert attribute(cuda, function, CLUSTER_WIDTH) == 2
        assert cuda.status("cuFuncSetAttribute", function, CLUSTER_WIDTH, 4) == Status.INVALID_VALUE

    def test_launch_is_queued_and_can_be_captured(self, cuda, own, load):
        function, stream = load(), own.stream()
        assert launch(cuda, function, stream=stream) == Status.SUCCESS  # the first may wait
        with cuda.capture(stream) as graph:
            assert launch(cuda, function, stream=stream) == Status.SUCCESS
        own.callback(graph.destroy)
        assert cuda.get("cuGraphGetNodes", graph.handle, 0) == 1
        graph.launch(stream)
        with cuda.hold(stream):
            assert launch(cuda, function, stream=stream) == Status.SUCCESS
            assert not finishes(cuda, "cuStreamQuery", stream)


class TestOccupancy:
    @pytest.mark.parametrize(
        ("threads", "shared", "blocks"), [(32, 0, 32), (100, 0, 16), (1024, 0, 2), (32, 40_000, 5)]
    )
    def test_active_blocks(self, cuda, load, threads, shared, blocks):
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        assert cuda.create(query, load(), threads, shared, kind=c_int) == blocks

    @pytest.mark.parametrize(
        ("bytes_per_thread", "limit", "blocks", "threads"),
        [(0, 0, 2, 1024), (0, 300, 8, 256), (64, 0, 4, 512)],
    )
    def test_block_size(self, cuda, load, bytes_per_thread, limit, blocks, threads):
        ask = ctypes.CFUNCTYPE(c_size_t, c_int)(lambda size: size * bytes_per_thread)
        grid, block = c_int(), c_int()
        query = "cuOccupancyMaxPotentialBlockSize"
        cuda.call(query, byref(grid), byref(block), load(), ask, 0, limit)
        multiprocessors = cuda.create("cuDeviceGetAttribute", 16, 0, kind=c_int)
        assert (grid.value, block.value) == (blocks * multiprocessors, threads)

    def test_available_shared_memory(self, cuda, load):
        found = cuda.create("cuOccupancyAvailableDynamicSMemPerBlock", load(), 8, 64)
        assert found == pytest.approx((228 << 10) / 8, abs=1024)

    def test_clusters(self, cuda, load):
        function = load()

        def ask(query, cluster=None):
            return cuda.create(query, function, config(64, cluster, 1024), kind=c_int)

        assert ask("cuOccupancyMaxPotentialClusterSize") == 8
        assert ask("cuOccupancyMaxActiveClusters", 2) > ask("cuOccupancyMaxActiveClusters", 8) > 0
        cuda.call("cuFuncSetAttribute", function, LARGE_CLUSTERS, 1)
        assert ask("cuOccupancyMaxPotentialClusterSize") == 16
