"""Loading modules, finding their kernels, and what the driver says about those."""

import gc
import pickle
import weakref

import pytest
from support import KIB
from support.buffers import StreamOwner, settle
from support.kernels import HEADER, ONE, empty_kernel, entry, require_nvrtc

import cudamem as cm
from cudamem.kernels.names import parameter_kinds

PTX = HEADER + ".visible .global .align 4 .u32 counts[2] = {5, 6};\n" + entry("one", "u64", "f32")
OVERLOADED = HEADER + entry("_Z4pickPf", "u64") + entry("_Z4pickPi", "u64") + entry("_ZN1a1bEv")


def loaded():
    settle()
    return cm.testing.handles()["modules"]


class TestLoading:
    def test_from_text_bytes_and_a_file(self, tmp_path):
        path = tmp_path / "misnamed.cubin"
        path.write_text(PTX)
        unterminated = memoryview(PTX.encode() + b"junk")[:-4]
        for module in (
            cm.Module.from_ptx(PTX),
            cm.Module.from_ptx(PTX.encode() + b"\0", device=0),
            cm.Module.from_bytes(unterminated),
            cm.Module.from_file(path, device=cm.Device(0)),
        ):
            kernel = module.function("one")
            assert (kernel.name, kernel.parameter_sizes) == ("one", (8, 4))
            assert kernel.device == module.device == cm.Device(0)

    def test_from_source_knows_templates_and_keeps_warnings(self):
        require_nvrtc()
        source = "template <class T> __global__ void idle(T) { int unused; }"
        module = cm.Module.from_source(source, ["-arch=compute_75"], names=["idle<short>"])
        assert module.function("idle<short>").parameter_sizes == (2,)
        assert "unused" in module.log
        module.function("idle").launch(ONE, 7)

    def test_a_bad_file_is_named(self, tmp_path):
        path = tmp_path / "cut.ptx"
        path.write_text(PTX[:-4])
        with pytest.raises(ValueError, match=r"cut\.ptx.*truncated"):
            cm.Module.from_file(path)
        with pytest.raises(FileNotFoundError):
            cm.Module.from_file(tmp_path / "absent")

    @pytest.mark.parametrize("way", ["from_ptx", "from_bytes", "from_file", "from_source"])
    @pytest.mark.parametrize("given", [None, 3, [1]])
    def test_wrong_types(self, way, given):
        with pytest.raises(TypeError):
            getattr(cm.Module, way)(given)

    def test_the_drivers_refusal_carries_its_log(self):
        with pytest.raises(cm.CudaError, match="INVALID_PTX") as caught:
            cm.Module.from_ptx(HEADER + "nonsense;")
        assert "line 4" in caught.value.log
        assert caught.value.log in str(caught.value)

    def test_cpp_names(self):
        module = cm.Module.from_ptx(OVERLOADED)
        assert module.function("a::b").handle == module.function("_ZN1a1bEv").handle
        with pytest.raises(ValueError, match="any of _Z4pickPf, _Z4pickPi"):
            module.function("pick")
        with pytest.raises(cm.CudaError, match=r"no kernel 'b': it has a::b, pick.*names="):
            module.function("b")
        with pytest.raises(ValueError, match="NUL"):
            module.function("a::b\0")
        with pytest.raises(TypeError, match="name must be a str"):
            module.function(None)

    def test_a_variable_is_a_buffer_that_keeps_its_module(self):
        with cm.Module.from_ptx(PTX) as module:
            counts = module.variable("counts", "uint32")
            with pytest.raises(cm.CudaError, match="no variable 'other'"):
                module.variable("other")
        settle()
        counts[:1].fill(9)
        assert counts.to_host().tolist() == [9, 6]


class TestLifetime:
    def test_closed_and_unmade_objects_raise(self):
        module = cm.Module.from_ptx(PTX)
        kernel = module.function("one")
        for thing in (module, kernel):
            assert "device 0" in repr(thing)
            with pytest.raises(TypeError, match="pickled"):
                pickle.dumps(thing)
            with pytest.raises(TypeError, match="comes from"):
                type(thing)()
            thing.close()
            thing.close()
        for thing in (module, cm.Module.__new__(cm.Module)):
            assert repr(thing) == "<Module closed>"
            with pytest.raises(ValueError, match="closed"):
                thing.function("one")
        for thing in (kernel, cm.Function.__new__(cm.Function)):
            with pytest.raises(ValueError, match="closed"):
                thing.launch(ONE, None, 0.0)
            with pytest.raises(ValueError, match="closed"):
                thing.attribute("num_regs")

    @pytest.mark.sim
    def test_a_module_outlives_its_functions_and_their_launches(self):
        before, stream = loaded(), cm.Stream()
        with cm.Module.from_ptx(PTX) as module:
            kernel = module.function("one")
        assert loaded() == before + 1
        with cm.testing.hold(stream):
            kernel.launch(ONE, None, 0.0, stream=stream)
            kernel.close()
            cm.Stream().synchronize()
            assert cm.testing.handles()["modules"] == before + 1
        assert loaded() == before

    def test_closing_does_not_wait_for_a_busy_device(self):
        stream, module = cm.Stream(), cm.Module.from_ptx(PTX)
        with cm.testing.hold(stream):
            module.close()
            assert not stream.query()

    @pytest.mark.sim
    def test_modules_do_not_pile_up_without_a_synchronisation(self):
        before = loaded()
        for _ in range(20):
            cm.Module.from_ptx(PTX)
        assert cm.testing.handles()["modules"] <= before + 2

    @pytest.mark.parametrize("kind", ["Module", "Function"])
    def test_borrowing_keeps_the_owner_past_queued_launches(self, kind):
        stream, module, owner = cm.Stream(), cm.Module.from_ptx(PTX), StreamOwner(0)
        alive = weakref.ref(owner)
        if kind == "Module":
            kernel = cm.Module.borrow(module.handle, owner).function("one")
        else:
            kernel = cm.Function.borrow(module.function("one").handle, owner)
        assert (kernel.name, kernel.parameter_sizes) == ("one", (8, 4))
        kernel.launch(ONE, None, 0.0, stream=stream)
        with cm.testing.hold(stream):
            kernel.launch(ONE, None, 0.0, stream=stream)
            del kernel, owner
            gc.collect()
            assert alive() is not None
        settle()
        assert alive() is None
        module.function("one").launch(ONE, None, 0.0)  # it is still loaded

    @pytest.mark.parametrize("kind", ["Module", "Function"])
    def test_borrowing_what_is_no_handle(self, kind):
        with pytest.raises(ValueError, match="0 is not a CU"):
            getattr(cm, kind).borrow(0)
        with pytest.raises(TypeError, match="handle"):
            getattr(cm, kind).borrow("one")

    @pytest.mark.sim
    @pytest.mark.parametrize(
        "function", ["cuModuleLoadDataEx", "cuModuleGetFunction", "cuFuncGetParamInfo"]
    )
    def test_a_driver_failure_raises_and_leaks_nothing(self, function):
        before = loaded()
        with cm.testing.fail(function), pytest.raises(cm.CudaError, match="UNKNOWN"):
            empty_kernel("u32")
        assert loaded() == before

    @pytest.mark.sim
    def test_a_failure_to_unload_is_a_warning(self, cuda):
        settle()
        module = cm.Module.from_ptx(PTX)
        handle = module.handle
        with cm.testing.fail("cuModuleUnload"), pytest.warns(RuntimeWarning, match="unloading"):
            module.close()
        cuda.call("cuModuleUnload", handle)  # later tests count on the device's free bytes


class TestQuestions:
    @pytest.fixture
    def kernel(self):
        return empty_kernel()

    @pytest.mark.parametrize(
        ("ours", "theirs", "prefix"),
        [
            ("FunctionAttribute", "CUfunction_attribute", "CU_FUNC_ATTRIBUTE_"),
            ("CacheConfig", "CUfunc_cache", "CU_FUNC_CACHE_"),
            ("CaptureMode", "CUstreamCaptureMode", "CU_STREAM_CAPTURE_MODE_"),
        ],
    )
    def test_enums_agree_with_cuda_python(self, ours, theirs, prefix):
        theirs = getattr(pytest.importorskip("cuda.bindings.driver"), theirs)
        for member in getattr(cm, ours):
            assert member == getattr(theirs, prefix + member.name).value

    def test_attributes(self, kernel):
        values = {which.name: kernel.attribute(which) for which in cm.FunctionAttribute}
        assert values["MAX_THREADS_PER_BLOCK"] == kernel.attribute("max_threads_per_block") == 1024
        assert values["PTX_VERSION"] == 75
        with pytest.raises(cm.CudaError, match="setting num_regs of empty"):
            kernel.set_attribute("num_regs", 8)
        with pytest.raises(ValueError, match="not a FunctionAttribute"):
            kernel.attribute("colour")
        with pytest.raises(ValueError, match="value must be"):
            kernel.set_attribute("max_dynamic_shared_size_bytes", 2**32)
        for config in cm.CacheConfig:
            kernel.set_cache_config(config.name.lower())
        with pytest.raises(ValueError, match="not a CacheConfig"):
            kernel.set_cache_config(9)

    def test_more_shared_memory_must_be_asked_for(self, kernel):
        config = cm.LaunchConfig(1, 1, "60KiB")
        with pytest.raises(cm.CudaError, match="49152 bytes.*max_dynamic_shared_size_bytes"):
            kernel.launch(config)
        kernel.set_attribute("max_dynamic_shared_size_bytes", 60 * KIB)
        assert kernel.attribute("max_dynamic_shared_size_bytes") == 60 * KIB
        kernel.launch(config)

    def test_active_blocks_and_available_shared_memory_agree(self, kernel):
        assert kernel.max_active_blocks((16, 16)) == kernel.max_active_blocks(256) >= 4
        assert 0 < kernel.max_active_blocks(32, "48KiB") < kernel.max_active_blocks(32)
        room = kernel.available_dynamic_smem(8, 64)
        assert 0 < kernel.available_dynamic_smem(16, 64) < room
        assert kernel.max_active_blocks(64, room // 2) >= 8 > kernel.max_active_blocks(64, 48 * KIB)

    def test_block_size(self, kernel):
        grid, block = kernel.max_potential_block_size()
        processors = cm.Device().attribute("multiprocessor_count")
        assert grid == kernel.max_active_blocks(block) * processors
        assert 0 < kernel.max_potential_block_size(limit=100)[1] <= 100

    def test_block_size_with_shared_memory_that_depends_on_it(self, kernel):
        ask = kernel.max_potential_block_size
        assert ask(lambda block: 40 * KIB, 200) == ask(40 * KIB, 200)
        assert ask(lambda block: 0 if block == 96 else 48 * KIB, 128)[1] == 96
        with pytest.raises(ZeroDivisionError):
            ask(lambda block: 1 // 0)
        with pytest.raises(ValueError, match="shared_mem"):
            ask(lambda block: -1)
        with pytest.raises(ValueError, match="closed"):
            ask(lambda block: kernel.close() or 0)

    def test_clusters(self):
        if cm.Device().compute_capability < (9, 0):
            pytest.skip("needs a GPU with clusters")
        kernel = cm.Module.from_ptx(HEADER.replace("75", "90") + entry("empty")).function("empty")
        pairs, eights = (cm.LaunchConfig(64, 128, cluster=size) for size in (2, 8))
        assert kernel.max_active_clusters(pairs) > kernel.max_active_clusters(eights) > 0
        assert kernel.max_potential_cluster_size(cm.LaunchConfig(64, 128)) == 8
        kernel.launch(pairs)
        with pytest.raises(cm.CudaError, match=r"cluster=\(64, 1, 1\)"):
            kernel.launch(cm.LaunchConfig(64, 128, cluster=64))
        with pytest.raises(TypeError):
            kernel.max_active_clusters(None)


@pytest.mark.parametrize(
    ("symbol", "kinds"),
    [
        ("_Z3addIfEvPT_PKS0_S0_", ["integer", "integer", "float"]),
        ("_Z4stepPd4Step", ["integer", "untyped"]),
        ("_Z1kSt4pairIifEyd", ["untyped", "integer", "float"]),
        ("plain", ["untyped", "untyped"]),
    ],
)
def test_a_mangled_name_gives_the_kinds_of_the_parameters(symbol, kinds):
    assert parameter_kinds(symbol, len(kinds)) == kinds
