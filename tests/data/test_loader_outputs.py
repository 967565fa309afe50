"""Batches as the arrays of PyTorch, CuPy and JAX, on those libraries' own streams."""

import contextlib
import itertools
import sys
import types
import weakref

import numpy as np
import pytest
from support.buffers import NUMBERS, PACKED, StreamOwner, assert_same, is_stuck, sample, settle
from support.documents import assert_batch, make_documents, on_host
from support.libraries import SMALL_FLOATS, CuPy, Torch, load
from support.loaders import copy_stream, numbered, order
from support.rawdlpack import Consumed

import cudamem as cm
from cudamem.data import Documents, Loader, Packed, Padded, Tokens, prefetch


@pytest.fixture(params=["Loader", "prefetch"])
def batches_of(request, pool):
    """Makes either kind of source, for `rows` in order. A library may let go of a batch late."""

    def make(rows, size, output):
        if request.param == "Loader":
            made = Loader(rows, size, prefetch=2, output=output, pool=pool)
        else:
            made = prefetch(np.split(rows, len(rows) // size), output=output, pool=pool)
        return sources.enter_context(made)

    with contextlib.ExitStack() as sources:
        yield make


class StandIn:
    """What the loader asks of the three libraries, and an array that is only an address."""

    def __init__(self, handle):
        self.cuda = self.dlpack = self
        self.use(handle)

    def use(self, handle):
        self.current = StreamOwner(handle)
        self.current.ptr = self.current.cuda_stream = handle

    def is_available(self):
        return True

    def current_device(self):
        return 0

    def current_stream(self, device):
        return self.current

    get_current_stream = current_stream

    class Device(contextlib.nullcontext):
        id = 0

    def from_dlpack(self, source):
        exports = hasattr(source, "__dlpack__")
        tensor = Consumed(source.__dlpack__(stream=self.current.handle) if exports else source)
        array = Address(tensor.ptr)
        weakref.finalize(array, tensor.delete)
        return array


class Allocating(StandIn):
    """As PyTorch, when it is left to allocate the arrays."""

    OutOfMemoryError, int32, int64 = MemoryError, "int32", "int64"

    def empty(self, shape, dtype, device):
        buf = cm.DeviceBuffer(shape, dtype, stream=self.current)
        return types.SimpleNamespace(data_ptr=lambda: buf.ptr, buf=buf)


def assert_delivers_documents(output, download, prefetch):
    """Small batches travel together, and an epoch may end or resume within such a group."""
    docs = Documents(make_documents(np.random.default_rng(0).integers(0, 40, 150)))
    for source in (Packed(docs, 32, split=False), Padded(docs)):
        expected = [on_host(batch) for batch in Loader(source, 4, shuffle=True)]
        with Loader(source, 4, shuffle=True, output=output, prefetch=prefetch) as loader:
            got = list(itertools.islice(loader, 5))
            loader.load_state_dict(loader.state_dict())
            got += loader
        for batch, wanted in zip(got, expected, strict=True):
            arrays = {name: download(x) for name, x in batch.items() if name != "max_seqlen"}
            assert_batch(batch | arrays, wanted)


class Address:
    def __init__(self, ptr):
        self.ptr = ptr


@pytest.mark.sim
class TestStandIns:
    @pytest.mark.parametrize("prefetch", [0, 9, None])
    def test_a_library_that_allocates_gets_each_array(self, scope, monkeypatch, prefetch):
        monkeypatch.setitem(sys.modules, "torch", Allocating(scope.stream()))
        assert_delivers_documents("torch", lambda array: array.buf.to_host(), prefetch)

    def test_its_small_batches_share_a_transfer(self, scope, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch", Allocating(scope.stream()))
        before = cm.testing.calls().get("cuMemcpyHtoDAsync", 0)
        assert len(list(Loader((numbered(64), numbered(64)), 2, output="torch"))) == 32
        assert cm.testing.calls()["cuMemcpyHtoDAsync"] - before == 8

    @pytest.mark.parametrize("output", ["torch", "cupy", "jax"])
    def test_memory_is_ready_for_the_librarys_work_and_outlasts_it(
        self, cuda, scope, monkeypatch, batches_of, output
    ):
        streams, rows = [scope.stream(), scope.stream()], numbered(24, 2**16)
        library, result = StandIn(streams[0]), scope.memory(rows.nbytes)
        monkeypatch.setitem(sys.modules, output, library)
        for number, batch in enumerate(batches_of(rows, 1, output)):
            computing = library.current.handle
            if output == "jax":  # it computes on a stream that it never names
                computing = streams[1]
                cuda.order(streams[0], computing)
            else:
                library.use(streams[number // 3 % 2])
            cuda.copy(result + rows[0].nbytes * number, batch.ptr, rows[0].nbytes, computing)
            del batch
            cuda.synchronize(streams[0])
        cuda.synchronize()
        assert cuda.download(result, rows.nbytes) == rows.tobytes()

    @pytest.mark.parametrize(
        ("output", "dtype"), [("torch", PACKED), ("jax", "M8[s]"), ("cupy", "float8_e5m2")]
    )
    def test_a_dtype_that_the_library_lacks(self, monkeypatch, output, dtype):
        monkeypatch.setitem(sys.modules, output, StandIn(0))
        rows = np.zeros(2, dtype)
        with pytest.raises(TypeError, match=f"{output} has no dtype"):
            Loader(rows, 1, output=output)
        assert next(prefetch([rows], output=output)) is rows

    def test_a_library_that_is_missing_or_has_no_gpu_is_named(self, monkeypatch, batches_of):
        cpu_only = types.SimpleNamespace(cuda=types.SimpleNamespace(is_available=lambda: False))
        monkeypatch.setitem(sys.modules, "torch", cpu_only)
        monkeypatch.setitem(sys.modules, "cupy", None)
        with pytest.raises(RuntimeError, match="PyTorch that can use the GPU"):
            batches_of(numbered(2), 1, "torch")
        with pytest.raises(ImportError, match="cupy"):
            batches_of(numbered(2), 1, "cupy")


@pytest.mark.gpu
@pytest.mark.parametrize(("output", "kind"), [("torch", Torch), ("cupy", CuPy)])
class TestLibrariesWithStreams:
    def test_values_and_dtypes(self, batches_of, output, kind):
        module = load(kind).module
        for name in [*NUMBERS, *(SMALL_FLOATS if output == "torch" else ["bfloat16"])]:
            rows = sample((4, 3), name)
            batches = list(batches_of(rows, 2, output))
            assert isinstance(batches[1], module.Tensor if output == "torch" else module.ndarray)
            assert str(batches[1].dtype).removeprefix("torch.") == name
            assert tuple(batches[1].shape) == (2, 3)
            raw = load(kind).download(batches[1].view(module.uint8))
            assert raw.tobytes() == rows[2:].tobytes()

    @pytest.mark.parametrize("prefetch", [0, None])
    def test_packed_and_padded_documents(self, output, kind, prefetch):
        assert_delivers_documents(output, load(kind).download, prefetch)

    def test_rows_of_no_bytes(self, batches_of, output, kind):
        load(kind)
        assert [tuple(b.shape) for b in batches_of(np.empty((2, 0), "f4"), 2, output)] == [(2, 0)]

    def warmed(self, library, source, stream):
        """Every allocation and first launch happens before a stream is held."""
        result = library.upload(np.zeros((8, 4, 256), "f4"))
        settle()
        with library.using(stream):
            self.consume(library, source, result, 8)
        settle()
        return result

    def consume(self, library, source, result, count):
        for number, batch in zip(range(count), source, strict=False):
            library.add_one(batch)
            result[number][...] = batch
            del batch

    def test_the_current_stream_waits_for_the_copy(self, batches_of, output, kind):
        library, rows = load(kind), numbered(32, 256, "f4")
        source, stream = batches_of(rows, 4, output), library.new_stream()
        result = self.warmed(library, source, stream)
        rows += 100
        with library.using(stream), cm.testing.hold(copy_stream(source)):
            self.consume(library, source, result, 1)
            assert is_stuck(cm.Stream.borrow(stream))
        settle()
        assert_same(library.download(result)[0], rows[:4] + 1)

    def test_memory_is_not_reused_under_queued_kernels(self, batches_of, output, kind):
        library, rows = load(kind), numbered(32, 256, "f4")
        source, stream = batches_of(rows, 4, output), library.new_stream()
        result = self.warmed(library, source, stream)
        cm.asbuffer(result).zero()
        settle()
        with library.using(stream), cm.testing.hold(stream):
            self.consume(library, source, result, 8)
        settle()
        assert_same(library.download(result).reshape(rows.shape), rows + 1)


@pytest.mark.gpu
class TestJax:
    @pytest.fixture
    def jax(self):
        module = pytest.importorskip("jax")
        if module.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA plugin")
        return module

    def test_values_and_dtypes(self, jax, batches_of):
        for name in ["bool", "uint8", "int32", "float16", "complex64", *SMALL_FLOATS]:
            rows = numbered(4, 3).astype(name)
            batches = list(batches_of(rows, 2, "jax"))
            assert isinstance(batches[1], jax.Array)
            assert_same(np.asarray(batches[1]), rows[2:])

    def test_tokens_are_narrowed_behind_its_other_work_before_their_memory_is_reused(
        self, jax, pool
    ):
        tokens, kept = numbered(64 * 256 + 1, dtype="u2"), []
        busy, work = jax.numpy.zeros(2**27, "float32"), jax.jit(lambda array: array + 1)
        with Loader(Tokens(tokens, 256), 1, prefetch=1, output="jax", pool=pool) as loader:
            for _, targets in loader:
                kept.append(targets)
                for _ in range(4):
                    busy = work(busy)
        assert np.concatenate(list(map(np.asarray, kept))).ravel().tolist() == tokens[1:].tolist()


class TestWithPyTorchsData:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def test_cpu_tensors_are_a_source(self, torch):
        weights = torch.arange(12.0).reshape(2, 6).T.requires_grad_()
        [(rows, small)] = Loader((weights, torch.arange(6).bfloat16()), 6, shuffle=True)
        assert_same(rows.to_host(), weights.detach().numpy()[order(6)])
        assert_same(small.to_host(), np.array(order(6)).astype("bfloat16"))

    @pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:os.fork")
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"num_workers": 1, "persistent_workers": True, "timeout": 60},
            pytest.param({"pin_memory": True}, marks=pytest.mark.gpu),
        ],
        ids=["plain", "worker", "pinned"],
    )
    def test_prefetch_over_a_data_loader(self, torch, pool, options):
        real = torch.cuda.is_available() and not cm.testing.is_simulated()
        rows = [{"x": np.full(3, n, "f4"), "y": n, "name": str(n)} for n in range(10)]
        source = torch.utils.data.DataLoader(rows, 4, **options)
        with prefetch(source, output="torch" if real else "cudamem", pool=pool) as batches:
            next(iter(batches))
            assert len(batches) == 3
            for got, expected in zip(list(batches), list(source), strict=True):
                assert got["name"] == expected["name"]
                for key in "xy":
                    assert not real or got[key].is_cuda
                    assert_same(cm.asbuffer(got[key]).to_host(), expected[key].numpy())
