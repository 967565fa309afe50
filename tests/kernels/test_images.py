"""Checking images and compiling CUDA C++, none of which needs a driver."""

import contextlib
import re
import struct
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, run_script
from support.kernels import CUBIN, HEADER, entry, fatbin_of, require_nvrtc

import cudamem as cm
from cudamem.kernels.compiler import CompileError, compile_source
from cudamem.kernels.images import check_image
from cudamem.kernels.names import find_symbol, source_name

PTX = (HEADER + entry("first", "u64", "f32", "b32", 24) + entry("second")).encode()
SOURCE = """
__device__ float table[1 << 20];
__device__ __noinline__ float helper(int i) { return table[i]; }
namespace outer { namespace inner {
template <class T> __global__ void fill(T* out, T value) { *out = value; }
} }
namespace { __global__ void hidden(float* out) { *out = 1; } }
static __global__ void local(float* out) { *out = 2; }
extern "C" __global__ void plain(float* out, int i) {
    __shared__ float tile[8192];
    tile[threadIdx.x] = helper(i);
    __syncthreads();
    *out = tile[i];
}
"""
INSTANCE = "outer::inner::fill<double>"
BINARIES = {"cubin": CUBIN, "fatbin": fatbin_of(CUBIN, CUBIN)}


def patched(image, offset, layout, value):
    image = bytearray(image)
    struct.pack_into(layout, image, offset, value)
    return bytes(image)


class TestChecking:
    def test_ptx_gives_its_kernels_and_their_parameters(self):
        noisy = b"// .entry no() {\n/* } */" + PTX + b'.file 1 "{.entry"\n\0'
        assert check_image(noisy) == {
            "first": ((8, "integer"), (4, "float"), (4, "untyped"), (24, "record")),
            "second": (),
        }

    @pytest.mark.parametrize("kind", BINARIES)
    def test_a_binary_is_refused_wherever_it_is_cut(self, kind):
        assert check_image(BINARIES[kind]) == {"kernel": None}
        for length in range(4, len(BINARIES[kind])):
            with pytest.raises(ValueError, match="truncated"):
                check_image(BINARIES[kind][:length])

    def test_sections_that_overlap_are_not_each_copied(self):
        start, count = len(CUBIN) - 248, 1000
        more = struct.pack("<II16xQQI20x", 0, 1, 1, 64 * count, 0) * count
        image = patched(patched(CUBIN[: start + 192] + more, 56, "<H", 0), 60, "<H", 3 + count)
        tracemalloc.start()
        try:
            assert check_image(image) == {"kernel": None}
            assert tracemalloc.get_traced_memory()[1] < 20 * len(image)
        finally:
            tracemalloc.stop()

    def test_ptx_is_refused_wherever_a_kernel_is_cut(self):
        for length in range(len(HEADER) + 1, PTX.index(b"}")):
            with pytest.raises(ValueError, match="truncated"):
                check_image(PTX[:length])

    @pytest.mark.parametrize(
        ("image", "why"),
        [
            (b"", "empty"),
            (b" \n\0", "empty"),
            (b"\x89PNG\r\n", "not PTX, a cubin or a fatbin"),
            (b"__global__ void kernel() {}", "from_source"),
            (PTX[:60] + b"\0" + PTX[60:], "not PTX"),
            (struct.pack("<IIQQ", 0x466243B1, 1, 4096, 0), "not PTX"),  # it holds pointers
            (PTX + b'"\\' * 200_000 + b"x\nx", "truncated"),  # each quote could start a string
            (patched(CUBIN, 18, "<H", 62), "host program"),
            (patched(CUBIN, 32, "<Q", 2**63), "truncated"),
            (patched(CUBIN, 40, "<Q", 2**64 - 1), "truncated"),
            (patched(CUBIN, 62, "<H", 3), "damaged"),
            (patched(CUBIN, len(CUBIN) - 24, "<Q", 10**6), "a segment"),
            (patched(CUBIN, len(CUBIN) - 88, "<Q", 10**6), "a section"),
            (patched(CUBIN, len(CUBIN) - 120, "<I", 999), "a name"),
            (fatbin_of(), "damaged"),
            (fatbin_of(CUBIN[:-8]), "truncated"),
            (patched(fatbin_of(CUBIN), 20, "<I", 0), "damaged"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_says_what_is_wrong(self, image, why):
        with pytest.raises(ValueError, match=why):
            check_image(image)

    @pytest.mark.parametrize("image", [PTX, *BINARIES.values()], ids=["ptx", *BINARIES])
    @given(st.lists(st.tuples(st.integers(0, 1000), st.binary(max_size=8)), max_size=6))
    def test_damage_gives_a_value_error_or_a_list_of_kernels(self, image, changes):
        image = bytearray(image)
        for offset, noise in changes:
            offset %= len(image)
            image[offset : offset + len(noise)] = noise
        with contextlib.suppress(ValueError):
            assert all(isinstance(source_name(name), str) for name in check_image(bytes(image)))


class TestCompiling:
    @pytest.fixture(autouse=True)
    def nvrtc(self):
        return require_nvrtc()

    @pytest.mark.parametrize("options", ["", "-G", "-rdc=true", "-arch=sm_100 -lineinfo"])
    def test_what_nvrtc_makes_passes_and_has_its_names(self, options):
        made = compile_source(SOURCE, (9, 0), options, [INSTANCE, "hidden", "local"])
        assert made.image.startswith(b"\x7fELF")
        kernels = check_image(made.ptx)
        assert set(kernels) == set(check_image(made.image))
        assert set(map(source_name, kernels)) == {"outer::inner::fill", "hidden", "local", "plain"}
        assert find_symbol("outer::inner::fill", kernels) == made.symbols[INSTANCE]
        assert [size for size, _ in kernels[made.symbols[INSTANCE]]] == [8, 8]
        for length in range(4, len(made.image), 997):
            with pytest.raises(ValueError, match="truncated"):
                check_image(made.image[:length])

    def test_a_device_newer_than_nvrtc_gets_ptx_and_an_older_one_advice(self):
        made = compile_source(SOURCE, (99, 0))
        assert made.image == made.ptx
        with pytest.raises(cm.NotSupportedError, match="too new for sm_20"):
            compile_source(SOURCE, (2, 0))

    def test_an_error_carries_the_log(self):
        with pytest.raises(CompileError, match=r"source.cu\(2\).*nonsense") as caught:
            compile_source("\n__global__ void kernel() { nonsense; }", (9, 0))
        assert "nonsense" in caught.value.log
        with pytest.raises(CompileError, match="--no-such-option"):
            compile_source("", (9, 0), ["--no-such-option"])

    def test_finds_cudas_headers(self):
        find = getattr(sys.modules["cuda.pathfinder"], "find_nvidia_header_directory", None)
        if find is None or not find("cudart"):
            pytest.skip("CUDA's headers are not installed")
        source = '#include <cuda_fp16.h>\nextern "C" __global__ void kernel(__half) {}'
        assert check_image(compile_source(source, (9, 0)).ptx) == {"kernel": ((2, "record"),)}

    @pytest.mark.parametrize(
        "name",
        ["docs/kernels.md", "examples/pipeline.py", "tests/kernels/test_compiled_kernels.py"],
    )
    def test_the_sources_that_only_a_gpu_runs_compile(self, name):
        (source,) = re.findall(r'SOURCE = """(.*?)"""', (ROOT / name).read_text(), re.S)
        made = compile_source(source, (9, 0))
        assert (made.log, bool(check_image(made.image))) == ("", True)


def test_cuda_python_is_imported_only_to_compile_and_its_absence_is_explained():
    output = run_script("""
        import sys
        cm.Module, cm.Function, cm.Graph, cm.LaunchConfig(1, 1), cm.CaptureMode
        assert "cuda.bindings" not in sys.modules
        sys.modules["cuda.bindings.nvrtc"] = None
        try:
            cm.Module.from_source("")
        except cm.NotSupportedError as error:
            print(error)
    """)
    assert re.search("pip install .*nvidia-cuda-nvrtc", output)
