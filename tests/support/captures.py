"""Other libraries' graph captures, and work of cudamem's that must not ruin them."""

import gc
import threading

import cudamem as cm
from support import MIB
from support.loaders import numbered


def exported(pool, nbytes=200 * MIB):
    buf = pool.allocate(nbytes)
    assert buf.__cuda_array_interface__
    return buf


def drop_and_allocate(pool, stream, made):
    made.clear()
    made.append(pool.allocate(200 * MIB, stream))


def torch_capture(torch, work):
    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    count += 1
    with torch.cuda.graph(graph):
        count += 1
        work()
    graph.replay()
    assert count.item() == 2


def cupy_capture(cupy, work):
    count, stream = cupy.zeros(1), cupy.cuda.Stream(non_blocking=True)
    count += 1
    cupy.cuda.get_current_stream().synchronize()
    with stream:
        stream.begin_capture()
        count += 1
        work()
        stream.end_capture().launch()
        assert count.item() == 2


def beside_a_library(name):
    library, capture = __import__(name), {"torch": torch_capture, "cupy": cupy_capture}[name]
    pool, stream = cm.get_pool(), cm.Stream()
    made = [exported(pool)]
    capture(library, lambda: drop_and_allocate(pool, stream, made))
    made.clear()

    def feed():
        loader = cm.data.Loader(numbered(40, 2**16), 2, stream=stream)
        while not stop.is_set():
            seen.extend(batch.__cuda_array_interface__["shape"] for batch in loader)
            fed.set()

    stop, fed, seen = threading.Event(), threading.Event(), []
    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        assert fed.wait(60)
        gc.freeze()  # PyTorch collects before each capture
        for _ in range(30):
            fed.clear()
            capture(library, lambda: fed.wait(0.002))
    finally:
        stop.set()
        feeder.join()
    assert set(seen) == {(2, 2**16)}
