"""Kernels that compute something, and so need a GPU."""

import numpy as np
import pytest
from support import ROOT, run_python
from support.buffers import new_streams, values
from support.kernels import ONE, require_nvrtc

import cudamem as cm
from cudamem.kernels.compiler import compile_source

pytestmark = pytest.mark.gpu

SOURCE = """
__constant__ int offset;
struct Step { char flag; double size; };
template <class T> __global__ void add(T* out, const T* in, T amount) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    out[index] = in[index] + amount;
}
__global__ void step(double* out, Step by) { *out = by.flag * by.size + offset; }
extern "C" __global__ void shape(unsigned* out) {
    unsigned shared, cluster = 1;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared));
#if __CUDA_ARCH__ >= 900
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(cluster));
#endif
    unsigned all[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z,
                      shared, cluster};
    for (int index = 0; index < 8; ++index) out[index] = all[index];
}
"""
WIDE = cm.LaunchConfig.covering(1024)


@pytest.fixture(scope="module")
def module():
    require_nvrtc()
    return cm.Module.from_source(SOURCE, names=["add<float>", "add<int>"])


def test_the_kernel_sees_its_configuration(module):
    kernel, out = module.function("shape"), cm.DeviceBuffer(8, "uint32")
    kernel.launch(cm.LaunchConfig((4, 3, 2), (7, 6, 5), 512), out)
    assert out.to_host().tolist() == [4, 3, 2, 7, 6, 5, 512, 1]
    if cm.Device().compute_capability >= (9, 0):
        kernel.launch(cm.LaunchConfig((4, 2), 32, 256, cluster=(2, 2)), out, stream=cm.Stream())
        assert out.to_host().tolist() == [4, 2, 1, 32, 1, 1, 256, 4]


def test_a_struct_a_constant_and_mapped_memory(module):
    out = cm.PinnedHostBuffer.zeros(1, "float64", mapped=True)
    by = np.array((2, 1.25), np.dtype([("flag", "i1"), ("size", "f8")], align=True))[()]
    module.variable("offset", "int32").fill(10)
    module.function("step").launch(ONE, out, by)
    assert out.numpy()[0] == 12.5


def test_a_cubin_from_a_file(module, tmp_path):
    path = tmp_path / "kernels"
    path.write_bytes(compile_source(SOURCE, cm.Device().compute_capability, (), "add<float>").image)
    buf = cm.DeviceBuffer.full(1024, 1, "float32")
    cm.Module.from_file(path).function("add").launch(WIDE, buf, buf, 0.5)
    assert values(buf) == {1.5}
    with pytest.raises(TypeError, match="float"):
        cm.Module.from_file(path).function("add").launch(WIDE, buf, buf, 2)


def test_launches_and_replays_on_many_streams_take_turns(module):
    add, streams = module.function("add<int>"), new_streams(3)
    buf = cm.DeviceBuffer.zeros(1024, "int32")
    with cm.Graph.capture(streams[0]) as graph:
        temporary = cm.DeviceBuffer(1024, "int32", stream=streams[0])
        add.launch(WIDE, temporary, buf.as_readonly(), 600)
        add.launch(WIDE, buf, temporary, 400, stream=streams[0])
        del temporary
    for turn in range(90):
        add.launch(WIDE, buf, buf, 1, stream=streams[turn % 3])
        graph.launch(streams[turn // 2 % 3])
    assert values(buf) == {90 * 1001}


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_another_librarys_arrays(module, name):
    library, add, stream = pytest.importorskip(name), module.function("add<float>"), cm.Stream()
    place = {"device": "cuda"} if name == "torch" else {}
    array = library.ones(1024, dtype=library.float32, **place)
    add.launch(WIDE, array, array, 2.0)
    assert float(array.sum()) == 3 * 1024
    with cm.Graph.capture(stream) as graph:
        add.launch(WIDE, array, array, 1.0, stream=stream)
    graph.launch(0)
    assert float(array.sum()) == 4 * 1024


def test_the_pipeline_example(module):
    done = run_python(ROOT / "examples" / "pipeline.py")
    assert (done.returncode, done.stdout.count("right")) == (0, 2), done.stderr
