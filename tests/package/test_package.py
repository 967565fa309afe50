"""The package as a whole: importing, layering, and what is installed."""

import ctypes.util
import inspect
import pickle
import re
import shutil
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
from support import GIB, KIB, MIB, ROOT, run_python, run_script

import cudamem as cm
from cudamem.runtime.options import format_size, parse_size

SOURCE = ROOT / "cudamem"
INSTALLED = Path(cm.__file__).parent
# Each may import only those before it.
PUBLIC_NAMES = SOURCE / "adapters/dcp.py"  # which nothing in the package imports
LAYERS = [
    *("driver", "runtime", "transfer", "memory", "buffers", "ipc", "kernels", "adapters", "io"),
    *("data", "sim", "testing", "cli"),
]
MENTION = re.compile(
    r"""(?:^\s*(?:from|c?import)\s+|import_module\(["'])(?:cudamem\b\.?|\.)(\w*)""", re.MULTILINE
)
UPCALLS = SOURCE / "runtime" / "upcalls.pyx"
ERRORS = [cm.CudaError, cm.OutOfMemoryError, cm.DriverNotFoundError, cm.NotSupportedError]


def sources(*suffixes, under=""):
    return sorted(path for path in (SOURCE / under).rglob("*") if path.suffix in suffixes)


class TestImport:
    def test_touches_no_driver_and_no_other_gpu_library(self):
        run_script("""
            import sys
            cm.testing, cm.DeviceBuffer, cm.Access.READ
            assert "libcuda" not in open("/proc/self/maps").read()
            assert not {"cuda.bindings", "cupy", "numba", "torch", "matplotlib"} & set(sys.modules)
        """)

    @pytest.mark.parametrize("library", ["./no-such-driver.so", ctypes.util.find_library("m")])
    def test_without_a_driver_every_first_use_points_to_the_simulator(self, library):
        output = run_script(
            """
            assert cm.is_available() is False
            for use in (cm.device_count, cm.driver_version, cm.Device, cm.Stream, cm.Event,
                        cm.MemPool, cm.get_pool, cm.pinned_pool, cm.testing.calls,
                        lambda: cm.DeviceBuffer(1), lambda: cm.PinnedHostBuffer(1),
                        lambda: cm.Stream.borrow(0), lambda: cm.Device.borrow(1 << 20)):
                try:
                    use()
                except cm.DriverNotFoundError as error:
                    print("CUDAMEM_DRIVER=sim" in str(error))
            """,
            CUDAMEM_DRIVER=library or "libm.so.6",
        )
        assert output.split() == ["True"] * 13

    @pytest.mark.sim
    def test_a_driver_that_sees_no_gpu_counts_as_none(self):
        done = run_python("-c", "import cudamem; cudamem.Device()", CUDAMEM_SIM_DEVICES=0)
        assert re.search("DriverNotFoundError: .*no GPU.*CUDAMEM_DRIVER=sim", done.stderr)

    @pytest.mark.sim
    def test_the_simulator_can_be_chosen_after_a_failed_first_use(self):
        run_script(
            """
            import os
            assert not cm.is_available()
            os.environ["CUDAMEM_DRIVER"] = "sim"
            assert cm.DeviceBuffer.full(2, 7, "int32").to_host().tolist() == [7, 7]
            """,
            CUDAMEM_DRIVER="./no-such-driver.so",
        )

    @pytest.mark.sim
    @pytest.mark.parametrize("version", [12000, 12040, 12080])
    def test_cuda_12_drivers_run_the_main_job(self, version):
        run_script(
            f"""
            assert cm.driver_version() == {version}
            pool, stream = cm.MemPool(max_size="64MiB"), cm.Stream()
            for value in range(40):  # exported memory has to come back, or the limit is hit
                buf = cm.DeviceBuffer(8 << 20, pool=pool, stream=stream)
                buf[:4].memset(value)
                buf.__cuda_array_interface__
                assert buf[:4].to_host(stream=0).tolist() == [value] * 4
            start, end = (stream.record(cm.Event(timing=True)) for _ in range(2))
            assert start.elapsed_time(end) >= 0
            del buf
            pool.trim_to(0)
            assert pool.stats().reserved_current == 0
            assert cm.testing.races() == []
            """,
            CUDAMEM_SIM_VERSION=version,
        )

    def test_the_unbuilt_source_says_what_to_do(self, tmp_path):
        shutil.copytree(SOURCE, tmp_path / "cudamem")
        # -S hides an editable install, which would answer first.
        done = run_python("-S", "-c", "import cudamem", PYTHONPATH=tmp_path)
        assert re.search("ImportError: .*source folder.*pip install", done.stderr)

    def test_an_unknown_name_is_an_attribute_error(self):
        with pytest.raises(AttributeError, match="nothing_here"):
            _ = cm.nothing_here


class TestLayout:
    def test_every_folder_has_a_place(self):
        folders = {path.relative_to(SOURCE).parts[0] for path in sources(".py", ".pyx", ".cpp")}
        assert folders - {"__init__.py", "__main__.py"} <= set(LAYERS)

    @pytest.mark.parametrize("layer", [name for name in LAYERS if name != "cli"])
    def test_a_folder_imports_only_from_those_before_it(self, layer):
        allowed = [*LAYERS[: LAYERS.index(layer) + 1], "capi"]  # which only declares cudamem.h
        wrong = [
            f"{path.name}: {match[0].strip()}"
            for path in sources(".py", ".pyx", ".pxd", under=layer)
            for match in MENTION.finditer(path.read_text())
            if match[1] not in allowed and path not in (UPCALLS, PUBLIC_NAMES)
        ]
        assert wrong == []

    def test_the_allocator_imports_nothing_else_of_its_folder(self):
        wrong = [
            f"{path.name}: {name}"
            for path in sources(".pyx", ".pxd", under="memory/allocator")
            for name in re.findall(r"^from cudamem\.memory\.(\w+)", path.read_text(), re.MULTILINE)
            if name != "allocator"
        ]
        assert wrong == []

    def test_these_are_all_the_upward_calls(self):
        imported = re.findall(r'import_module\("cudamem\.([\w.]+)"', UPCALLS.read_text())
        assert imported == ["ipc.handle", "adapters.registry"]
        declared = re.findall(r"\(\*(\w+)\).*# (\S+)", UPCALLS.with_suffix(".pxd").read_text())
        assigned = [
            (name, str(path.relative_to(SOURCE).with_suffix("")))
            for path in sources(".pyx")
            for name in re.findall(r"\bupcalls\.(\w+) = ", path.read_text())
        ]
        assert sorted(assigned) == sorted(declared) != []

    def test_no_other_module_exports_a_function_pointer_to_fill_in(self):
        pointer = re.compile(r"^cdef [^(\n]*\(\*\w+\)\(", re.MULTILINE)
        assert [path.name for path in sources(".pxd") if pointer.search(path.read_text())] == []

    def test_only_the_ends_know_the_simulator(self):
        knowing = {
            path.relative_to(SOURCE).parts[0]
            for path in sources(".py", ".pyx", ".pxd")
            if re.search(r"simulat|cudamem_sim|\bsim\b", path.read_text(), re.IGNORECASE)
        }
        assert knowing <= {"driver", "testing", "cli"}

    def test_every_extension_that_python_can_use_has_a_stub(self):
        visible = re.compile(r"^(def|(?<!internal\n)cdef class) [A-Za-z]", re.MULTILINE)
        stubs = {path.with_suffix(".pyx") for path in sources(".pyi")}
        defining = {path for path in sources(".pyx") if visible.search(path.read_text())}
        assert defining - stubs == set()
        assert stubs <= set(sources(".pyx"))

    def test_every_source_file_is_installed(self):
        names = [path.relative_to(SOURCE) for path in sources(".py", ".pyi", ".typed")]
        assert [str(name) for name in names if not (INSTALLED / name).exists()] == []

    @pytest.mark.parametrize("module", [cm, cm.testing], ids=lambda module: module.__name__)
    def test_public_names_have_docstrings(self, module):
        things = {name: getattr(module, name) for name in module.__all__}
        for name, kind in list(things.items()):
            if inspect.isclass(kind) and not issubclass(kind, (Enum, BaseException)):
                for member, value in inspect.getmembers(kind):
                    described = inspect.isroutine(value) or inspect.isdatadescriptor(value)
                    if described and not member.startswith("_"):
                        things[f"{name}.{member}"] = value
        assert [name for name, thing in things.items() if not (thing.__doc__ or "").strip()] == []


class TestErrors:
    def test_they_are_the_builtin_kinds_that_callers_catch(self):
        assert all(issubclass(kind, cm.CudaError) for kind in ERRORS)
        assert issubclass(cm.CudaError, RuntimeError)
        assert issubclass(cm.OutOfMemoryError, MemoryError)

    @pytest.mark.parametrize("kind", ERRORS)
    def test_they_pickle(self, kind):
        for error in (kind("why"), kind("why", 700, "CUDA_ERROR_ILLEGAL_ADDRESS")):
            twin = pickle.loads(pickle.dumps(error))
            assert (type(twin), str(twin)) == (kind, "why")
            assert (twin.code, twin.name) == (error.code, error.name)

    def test_a_driver_failure_carries_its_code_and_name(self):
        with pytest.raises(cm.CudaError, match="CUDA_ERROR_INVALID_VALUE") as caught:
            cm.Device().attribute(100_000)
        assert (caught.value.code, caught.value.name) == (1, "CUDA_ERROR_INVALID_VALUE")


@pytest.mark.parametrize("value", [cm.Advice.SET_READ_MOSTLY, None, 1.0])
def test_an_enum_argument_of_another_kind_names_both(value):
    for kind, use in {
        "DeviceAttribute": cm.Device().attribute,
        "DeviceFlags": cm.Device().set_flags,
        "Access": lambda access: cm.get_pool().set_access(0, access),
    }.items():
        with pytest.raises(TypeError, match=f"{kind}.* not {type(value).__name__}"):
            use(value)


class TestSizes:
    @pytest.mark.parametrize(
        ("value", "size"),
        [
            (0, 0),
            (np.uint8(200), 200),
            ("123", 123),
            ("123 B", 123),
            ("8GiB", 8 * GIB),
            (" 8 gib ", 8 * GIB),
            ("8G", 8 * GIB),
            ("8Gi", 8 * GIB),
            ("500 mb", 500_000_000),
            ("1.5KiB", 1536),
            ("0.1 GB", 100_000_000),
            (".5GiB", GIB // 2),
            ("2TiB", 2**41),
            (str(2**53 + 1), 2**53 + 1),
        ],
    )
    def test_are_read_as_people_write_them(self, value, size):
        assert parse_size(value, "limit") == size

    @pytest.mark.parametrize(
        "value", ["", "GiB", "-1", "8 GiBs", "1,5 GB", "1.5", "nan", "50%", "9999PiB", -1, 2**64]
    )
    def test_a_bad_value_names_the_option(self, value):
        with pytest.raises(ValueError, match="limit"):
            parse_size(value, "limit")

    @pytest.mark.parametrize("value", [1.0, None, b"8", [8]])
    def test_a_bad_type_names_the_option(self, value):
        with pytest.raises(TypeError, match="limit"):
            parse_size(value, "limit")

    @pytest.mark.parametrize("size", [0, 1023, KIB, 3 * MIB // 2, 80 * GIB, 2**41])
    def test_what_is_printed_can_be_typed_back(self, size):
        assert parse_size(format_size(size), "limit") == size
