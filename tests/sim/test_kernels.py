"""How much PTX the simulator understands, and what it reports about modules."""

import ctypes
import random
from ctypes import byref, c_int, c_uint64

import pytest
from support import rawcuda
from support.driver import function_of, kernel, launch, ptx, reports
from support.rawcuda import Status

import cudamem as cm

pytestmark = pytest.mark.sim

# One of everything that a compiler puts round a kernel.
BUSY = ptx(
    "// .entry commented() { /* nested",
    ".extern .func (.param .b32 result) vprintf(.param .b64 a, .param .b64 b);",
    ".func helper() { { ret; } }",
    ".extern .shared .align 16 .b8 dynamic[];",
    ".global .align 4 .u32 plain[2][2] = {{1, 2}, {3, 4}};",
    ".global .align 8 .u64 pointer = generic(plain);",
    ".global .attribute(.managed) .align 4 .u32 managed;",
    kernel(
        ".param .u64 .ptr .global .align 16 a",
        ".maxntid 128, 1, 1\n.minnctapersm 2",
        ".reg .b64 %rd<2>;\n.shared .align 4 .b8 tile[256];\n.loc 1 2 0\n$L__begin:\n"
        "/* st.global.u32 [%rd1], 0; */ ld.param.u64 %rd1, [a];",
    ),
    '.file 1 "odd{name.cu"',
    ".section .debug_str { $L__string: .b8 107, 0 }",
)


def load_status(cuda, image):
    module = c_uint64()
    status = cuda.status("cuModuleLoadDataEx", byref(module), image, 0, 0, 0)
    if status == Status.SUCCESS:
        cuda.call("cuModuleUnload", module)
    return status


class TestParsing:
    def test_finds_the_kernel_among_the_rest(self, cuda, own):
        function = function_of(cuda, own.module(BUSY))
        found = [cuda.create("cuFuncGetAttribute", n, function, kind=c_int) for n in (0, 1, 8)]
        assert found == [128, 256, (48 << 10) - 256]
        arguments = byref(ctypes.pointer(c_uint64()))
        assert launch(cuda, function, arguments=arguments) == Status.SUCCESS

    def test_variables_that_are_not_modelled(self, cuda, own):
        module, out = own.module(BUSY), byref(c_uint64())
        found = [
            cuda.status("cuModuleGetGlobal", out, 0, module, name)
            for name in (b"plain", b"pointer", b"managed")
        ]
        assert found == [Status.SUCCESS, Status.NOT_SUPPORTED, Status.NOT_SUPPORTED]

    @pytest.mark.parametrize("body", ["trap;", "{ st.global.u32 [0], 0; }", "L: @%p bra L;"])
    def test_kernel_that_does_something_is_refused(self, cuda, own, body):
        function = function_of(cuda, own.module(ptx(kernel(body=body))))
        assert launch(cuda, function) == Status.NOT_SUPPORTED

    @pytest.mark.parametrize(
        ("image", "expected"),
        [
            (b"", Status.INVALID_PTX),
            (b"__global__ void k() {}", Status.INVALID_PTX),
            (ptx().replace(b"sm_90", b"sm_120"), Status.INVALID_PTX),
            (ptx(kernel(".param .b8 a[40000]")), Status.INVALID_PTX),
            (ptx(kernel(body=".shared .b8 a[50000];")), Status.INVALID_PTX),
            (b"\x7fELF" + bytes(60), Status.NOT_SUPPORTED),
            (b"\x50\xed\x55\xba" + bytes(12), Status.NOT_SUPPORTED),
        ],
    )
    def test_other_images(self, cuda, image, expected):
        assert load_status(cuda, image) == expected

    def test_damaged_text_loads_or_is_refused(self, cuda):
        rng, found = random.Random(0), set()
        for cut in range(len(BUSY)):
            changed = bytearray(BUSY)
            changed[cut] = rng.choice(b'.,;:{}[]()="/9 \xff')
            found |= {load_status(cuda, BUSY[:cut]), load_status(cuda, bytes(changed))}
        assert found == {Status.SUCCESS, Status.INVALID_PTX}

    def test_failed_load_leaves_nothing(self, cuda):
        before = cm.testing.handles()
        image = ptx(".global .b8 small[8];", f".global .b8 huge[{1 << 39}];")
        assert load_status(cuda, image) == Status.OUT_OF_MEMORY
        assert cm.testing.handles() == before


class TestLifetimes:
    @pytest.fixture
    def module(self, cuda):
        return cuda.create("cuModuleLoadDataEx", ptx(kernel()), 0, 0, 0)

    def test_launch_waits_to_be_forced(self, cuda, own):
        function, stream = function_of(cuda, own.module(ptx(kernel()))), own.stream()
        assert launch(cuda, function, stream=stream) == Status.SUCCESS
        found = [cuda.status("cuStreamQuery", stream) for _ in range(2)]
        assert found == [Status.NOT_READY, Status.SUCCESS]

    @pytest.mark.parametrize("finished", [False, True])
    def test_unloading_under_a_launch(self, cuda, module, finished):
        launch(cuda, function_of(cuda, module))
        if finished:
            cuda.synchronize()
        cuda.call("cuModuleUnload", module)
        assert reports() == ([] if finished else ["race"])

    def test_unloading_under_a_graph(self, cuda, own, module):
        stream = own.stream()
        with cuda.capture(stream) as graph:
            launch(cuda, function_of(cuda, module), stream=stream)
        cuda.call("cuModuleUnload", module)
        assert reports() == ["use after free"]
        with pytest.raises(rawcuda.DriverError, match="status 700"):
            graph.launch(stream)
        graph.destroy()
        assert reports() == ["use after free"]

    def test_stale_handles(self, cuda, module):
        function = function_of(cuda, module)
        cuda.call("cuModuleUnload", module)
        assert launch(cuda, function) == Status.INVALID_HANDLE
        assert cuda.status("cuModuleUnload", module) == Status.INVALID_HANDLE
        assert reports() == ["stale handle"] * 2
