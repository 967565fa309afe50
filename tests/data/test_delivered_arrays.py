"""What a loader, `prefetch` or `load` gives a library behaves like that library's own array."""

import numpy as np
import pytest
from support import MIB, run_script
from support.buffers import held_briefly
from support.delivered_arrays import SOURCES
from support.libraries import CuPy, Torch, load
from support.loaders import numbered

import cudamem as cm
from cudamem.data import Loader

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("setup", ["", "cm.install('torch')"], ids=["alone", "installed"])
def test_record_stream_is_obeyed(setup):
    load(Torch)
    run_script(f"{setup}\nfrom support import delivered_arrays as t\nt.check_record_stream()")


def test_loaded_tensors_are_counted_and_resizable(tmp_path):
    torch = load(Torch).module
    cm.save(tmp_path / "w.safetensors", {"a": numbered(MIB), "b": numbered(3)})
    before = torch.cuda.memory_allocated()
    weights = cm.load(tmp_path / "w.safetensors", output="torch")
    assert torch.cuda.memory_allocated() - before >= 4 * MIB
    assert weights["b"].resize_(6)[:3].tolist() == [0, 1, 2]
    weights["a"].untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() - before < MIB


@pytest.mark.parametrize("source", SOURCES)
def test_batches_are_too(source):
    torch, cupy = load(Torch).module, load(CuPy).module
    [_, tensor] = SOURCES[source](numbered(2, 3), "torch")
    assert tensor.resize_(2, 3)[0].tolist() == [1, 1, 1]
    assert tensor.device == torch.device("cuda", 0)
    [_, array] = SOURCES[source](numbered(2, 3), "cupy")
    assert array.flags.owndata and not isinstance(array.data.mem, cupy.cuda.UnownedMemory)


@pytest.mark.parametrize(("output", "kind"), [("torch", Torch), ("cupy", CuPy)])
def test_a_named_stream_is_the_one_that_they_are_ready_on(tmp_path, output, kind):
    library, rows = load(kind), numbered(8, 2**18, "float32")
    stream = library.new_stream()
    np.save(tmp_path / "rows.npy", rows)
    got = [*Loader(rows, 1, output=output, stream=stream)]
    whole = cm.load(tmp_path / "rows.npy", output=output, stream=stream)
    with library.using(stream):
        assert np.array_equal(np.concatenate([library.download(each) for each in got]), rows)
        assert np.array_equal(library.download(whole), rows)


@pytest.mark.parametrize("kind", [Torch, CuPy])
def test_a_blocking_read_sees_their_kernel(tmp_path, kind):
    library, buf = load(kind), cm.DeviceBuffer.zeros(2**26, "float32")
    stream = library.new_stream()
    array = library.module.asarray(buf) if kind is CuPy else library.module.as_tensor(buf)
    buf.stream.synchronize()
    with library.using(stream):
        for _ in range(100):
            library.add_one(array)
    assert buf[-4:].to_host().tolist() == [100] * 4
    del array


def test_pytorch_gets_queued_work_through_the_array_interface():
    torch, stream = load(Torch).module, cm.Stream()
    buf, theirs = cm.DeviceBuffer.zeros(4, "int32", stream=stream), torch.cuda.Stream()
    with held_briefly(stream), torch.cuda.stream(theirs):
        buf.fill(7)
        assert torch.as_tensor(buf, device="cuda").tolist() == [7] * 4


class TestJax:
    @pytest.fixture(params=[*SOURCES, "load"])
    def deliver(self, request, tmp_path):
        if pytest.importorskip("jax").default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA plugin")

        def through(array):
            if request.param == "load":
                np.save(tmp_path / "x.npy", array[None])
                return np.asarray(cm.load(tmp_path / "x.npy", output="jax"))[0]
            [batch] = SOURCES[request.param](array[None], "jax")
            return np.asarray(batch)[0]

        return through

    @pytest.mark.parametrize(
        "value", [np.int64(2**31 + 5), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)]
    )
    def test_a_value_that_narrowing_would_change_is_refused(self, deliver, value):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            deliver(np.array([0, value], value.dtype))

    def test_values_that_fit_arrive(self, deliver):
        for array in (np.array([-(2**31), 2**31 - 1]), np.array([0.5, np.inf])):
            assert deliver(array).tolist() == array.tolist()

    def test_with_x64_all_do(self, deliver):
        import jax

        jax.config.update("jax_enable_x64", True)
        try:
            assert deliver(np.array([2**31 + 5])).tolist() == [2**31 + 5]
        finally:
            jax.config.update("jax_enable_x64", False)
