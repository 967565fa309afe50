"""Random copies through a library, with and without routing. Any difference is an assertion.

Run with a library's name, and optionally a seed and a number of cases. It prints how many copies
were routed each way.
"""

import contextlib
import random
import sys
import warnings
from importlib import import_module

import numpy as np

import cudamem as cm
from cudamem.adapters.routing import routed
from support import KIB, MIB
from support.numba_checks import load

SIZES = [0, KIB, MIB - 64, MIB, 3 * MIB + 40, 9 * MIB, 17 * MIB, 40 * MIB]
NOISE = np.random.default_rng(0).integers(0, 100, 2 * max(SIZES) + MIB, np.uint8)


def random_shape(chance, itemsize):
    count = chance.choices(SIZES, [1, 1, 1, 3, 5, 3, 2, 1])[0] // itemsize
    inner = [chance.choice([1, 2, 3, 8, 50]) for _ in range(chance.randrange(4))]
    shape = [-(-count // int(np.prod(inner))), *inner]
    chance.shuffle(shape)
    return shape


def values(chance, shape):
    """Small numbers, which every dtype holds."""
    start = chance.randrange(MIB // 4)
    return NOISE[start : start + int(np.prod(shape))].reshape(shape).copy()


def random_view(chance, shape, make, permute):
    """An array of `shape`: plain, with its axes in another order, or a part of a larger one."""
    kind = chance.choice(["plain"] * 3 + ["permuted", "part", "stepped"])
    if kind == "plain":
        return make(shape)
    if kind == "permuted":
        order = chance.sample(range(len(shape)), len(shape))
        return permute(make([shape[axis] for axis in order]), np.argsort(order).tolist())
    axis = shape.index(max(shape))
    cut = slice(3, None) if kind == "part" else slice(None, None, 2)
    larger = [
        *shape[:axis],
        shape[axis] + (3 if kind == "part" else shape[axis]),
        *shape[axis + 1 :],
    ]
    return make(larger)[(slice(None),) * axis + (cut,)]


def numpy_view(chance, shape, dtype):
    return random_view(chance, shape, lambda each: values(chance, each).astype(dtype), np.transpose)


def facts(array):
    return type(array), array.shape, array.strides, array.dtype, array.tobytes()


def torch_case(torch, chance):
    names = ["uint8", "bool", "int32", "int64", "float16", "bfloat16", "float32", "complex64"]
    host_type = gpu_type = getattr(torch, chance.choice(names))
    if chance.random() < 0.3:
        gpu_type = getattr(torch, chance.choice(names))
    shape, non_blocking = random_shape(chance, gpu_type.itemsize), chance.random() < 0.4
    pin = chance.random() < 0.15

    def make_host(each):
        tensor = torch.from_numpy(values(chance, each)).to(host_type)
        return tensor.pin_memory() if pin else tensor

    def make_gpu(each):
        return torch.from_numpy(values(chance, each)).to(gpu_type).pin_memory().cuda()

    def seen(tensor):
        plain = tensor.resolve_conj().contiguous()
        copy = torch.empty(plain.shape, dtype=plain.dtype, pin_memory=True).copy_(plain)
        data = copy.reshape(-1).view(torch.uint8).numpy().tobytes() if copy.numel() else b""
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_pinned(), data

    host = random_view(chance, shape, make_host, torch.permute)
    gpu = random_view(chance, shape, make_gpu, torch.permute)
    call = chance.choice(["to_gpu", "to_host", "copy_in", "copy_out", "broadcast"])
    if host_type.is_complex and chance.random() < 0.3:
        host = host.conj()
    stream = chance.choice([torch.cuda.default_stream(), torch.cuda.Stream()])
    with torch.cuda.stream(stream):
        if chance.random() < 0.5:  # earlier work, which the copy must follow
            earlier = gpu.clone().fill_(1)
            torch.cuda._sleep(10_000_000)
            gpu.copy_(earlier)
        if call == "to_gpu":
            result = host.to("cuda", gpu_type, non_blocking=non_blocking)
        elif call == "to_host":
            result = gpu.to("cpu", host_type, non_blocking=non_blocking)
        elif call == "copy_out":
            result = host.copy_(gpu, non_blocking=non_blocking)
        else:
            result = gpu.copy_(host[:1] if call == "broadcast" else host, non_blocking=non_blocking)
        # A blocking copy may be used on any stream at once, and a pageable source be overwritten.
        idle = non_blocking or not result.numel() or result.is_conj() or stream.query()
        if result.is_cuda and not pin:
            host.zero_()
        if non_blocking and (result.is_cuda or result.is_pinned()):
            stream.synchronize()
        early = None if result.is_cuda else seen(result)
    torch.cuda.synchronize()
    return early, seen(result), (idle or host.is_conj() or not gpu.is_contiguous())


def cupy_case(cupy, chance):
    names = ["uint8", "bool", "int32", "int64", "float16", "float32", "complex64", ">f4", "S4"]
    dtype = np.dtype(chance.choices(names, [4] * 7 + [1, 1])[0])
    shape = random_shape(chance, dtype.itemsize)
    host = numpy_view(chance, shape, "float32" if dtype.kind == "S" else dtype)
    gpu_type = host.dtype.newbyteorder("=")
    host = host.view(dtype)

    def seen(array):
        return array.strides, facts(array.get(order="A"))

    def make_gpu(each):
        return cupy.asarray(values(chance, each)).astype(gpu_type)

    gpu = random_view(chance, shape, make_gpu, cupy.transpose)
    stream = chance.choice([cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)])
    named, blocking = chance.choice([None, stream]), chance.random() < 0.5
    call = chance.choice(["asarray", "asarray", "array", "set", "get", "asnumpy", "out"])
    cupy.cuda.Device().synchronize()
    with stream:
        if chance.random() < 0.5:
            cupy.RawKernel(SPIN, "spin")((1,), (1,), ())
            gpu.fill(1)
        if call in ("asarray", "array"):
            options = {"dtype": chance.choice([None, None, None, "float64", dtype])}
            options |= {"order": chance.choice([None, "K", "A", "C", "F", "f"])}
            options |= {"copy": chance.choices([None, True, False], [5, 5, 1])[0]}
            options |= {"ndmin": chance.choice([0, 0, 2, 5])} if call == "array" else {}
            result = getattr(cupy, call)(host, blocking=blocking, **options)
        elif call == "set":
            gpu.set(host, stream=named)
            result = gpu
        elif call == "out":
            assert gpu.get(stream=named, out=host, blocking=blocking) is host
            return facts(host)
        else:
            function = cupy.ndarray.get if call == "get" else cupy.asnumpy
            return facts(function(gpu, named, chance.choice("CCFAc"), blocking=blocking))
        host[...] = 0
        return seen(result)


SPIN = 'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 10000000;); }'


def numba_case(cuda, chance):
    names = ["uint8", "int32", "float64", "complex64", "M8[s]", "i4,f4"]
    dtype = np.dtype(chance.choice(names))
    shape = random_shape(chance, dtype.itemsize)
    host, stream = numpy_view(chance, shape, dtype), chance.choice([0, cuda.stream()])
    pinning = cuda.pinned(host) if chance.random() < 0.1 and host.size else contextlib.nullcontext()
    with pinning:
        gpu = cuda.to_device(host, stream=stream)
        if chance.random() < 0.5:
            source = np.array(numpy_view(chance, shape, dtype), order="CF"[host.flags.fnc])
            gpu.copy_to_device(source, stream=stream)
            source[...] = np.zeros((), dtype)
        target = np.zeros_like(host) if chance.random() < 0.5 else None
        result = facts(gpu.copy_to_host(target, stream=stream))
        cuda.synchronize()
    return gpu.strides, result


def outcome(case, library, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return case(library, random.Random(seed))
        except (RuntimeError, TypeError, ValueError, BufferError) as error:
            return repr(error)


def main(name, first=0, count=120):
    library = load("numba.cuda") if name == "numba" else import_module(name)
    errors = 0
    for seed in range(int(first), int(first) + int(count)):
        results = []
        for copies in (False, True):
            cm.install(name, copies=copies)
            before = routed()
            results.append(outcome(globals()[f"{name}_case"], library, seed))
            assert copies or routed() == before
        assert results[0] == results[1], f"seed {seed}: {[str(each)[:300] for each in results]}"
        errors += isinstance(results[0], str)
    assert errors < int(count) / 2, results
    print(*(copies for copies, _, _ in routed()))


if __name__ == "__main__":
    main(*sys.argv[1:])
