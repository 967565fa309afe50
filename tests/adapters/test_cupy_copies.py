"""Which of CuPy's copies are routed, with a stand-in that notes those that are left to it."""

import pytest
from support import run_script
from support.standins import write_files

from cudamem.runtime.host import copy_threads

pytestmark = pytest.mark.skipif(copy_threads() < 2, reason="needs two threads for copies")

CUPY = """
    from types import SimpleNamespace as Fake
    import numpy as np
    import cudamem as cm

    __version__ = "14.2.0"

    class Stream:
        ptr = 0

        def synchronize(self):
            cm.Device().synchronize()

    class ndarray:
        def __init__(self, shape, dtype, order="C"):
            like = np.empty(shape, dtype, order)
            self.shape, self.dtype, self.nbytes = like.shape, like.dtype, like.nbytes
            self._c_contiguous, self._f_contiguous = like.flags["C"], like.flags["F"]
            self.buf = cm.DeviceBuffer.unpooled(like.nbytes)
            self.data = Fake(ptr=self.buf.ptr, device_id=0)

        def get(self, stream=None, order="C", out=None, blocking=True):
            "CuPy's words."
            return "own"

        def set(self, arr, stream=None):
            return "own"

    cuda = Fake(Stream=Stream, ExternalStream=Stream, get_current_stream=Stream)
    cuda.runtime = Fake(getDevice=lambda: 0)
    _core = Fake(array=lambda *args, **options: "own")
    _core.syncdetect = Fake(_declare_synchronize=lambda: None)
"""
PRELUDE = """
        import cupy
        from cudamem.adapters import cupy_copies
        cupy_copies.route_copies(True)
        array, host = cupy._core.array, np.arange(2**20, dtype="f4").reshape(512, -1)
"""


@pytest.fixture
def run(tmp_path):
    write_files(tmp_path, {"cupy.py": CUPY})
    return lambda source: run_script(PRELUDE + source, PYTHONPATH=tmp_path)


def test_plain_copies_keep_their_values_and_order(run):
    run("""
        cases = [
            (host, None, "K", "C"), (host.T, None, None, "F"), (host.T, None, "C", "C"),
            (host, None, "F", "F"), (host[::-1, ::2], None, "A", "C"), (host, "f8", "K", "C"),
        ]
        for source, dtype, order, expected in cases:
            made = array(source, dtype, None, order, blocking=True)
            back = made.get(order="A")
            assert back.flags[expected] and back.dtype == (dtype or source.dtype)
            assert np.array_equal(back, source)
            assert made.set(np.ascontiguousarray(back + 1)) is None
            assert made.get(cupy.Stream(), out=back) is back and np.array_equal(back, source + 1)
        assert cupy.ndarray.get.__doc__ == "CuPy's words."
    """)


def test_all_else_is_left_to_cupy(run):
    run("""
        pinned = cm.PinnedHostBuffer(host.shape, "f4").numpy()
        frozen = np.broadcast_to(host, host.shape)
        for source in (host[:1], [1.0], host.astype(">f4"), np.ma.array(host), pinned):
            assert array(source) == "own"
        for options in ({"copy": False}, {"ndmin": 3}, {"order": "x"}, {"subok": True}):
            assert array(host, **options) == "own"
        made = array(host)
        for other in (host[1:], host.astype("i4"), pinned, host.tolist()):
            assert made.set(other) == made.get(out=other) == "own"
        assert made.get(out=frozen) == made.get(order="x") == made.get(stream=3) == "own"
        cupy_copies.route_copies(False)
        assert array(host) == made.get() == made.set(host) == "own"
    """)


def test_in_cupy_13_copy_false_means_if_needed(run, tmp_path):
    write_files(tmp_path, {"cupy.py": CUPY.replace("14.2.0", "13.6.0")})
    run("        assert np.array_equal(array(host, None, False, None).get(), host)")


def test_an_unknown_release_is_left_alone(run):
    run("""
        cupy.__version__ = "15.0.0"
        cupy_copies.route_copies(True)
        assert array(host) == "own" and "this is 15.0.0" in cupy_copies.obstacle()
    """)
