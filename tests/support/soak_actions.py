"""What each thread of the soak does. Every buffer that it keeps comes with the bytes it must hold.

A kept buffer is never written again, since another library may still be reading it.
"""

import collections
import contextlib
import ctypes
import importlib
import itertools
import mmap
import random
from typing import NamedTuple

import numpy as np

import cudamem as cm
from support import KIB, MIB, random_bytes
from support.kernels import HEADER, entry

# target[i] = source[i] ^ key, for i < count
XOR = """
.reg .pred %past;
.reg .b32 %r<5>;
.reg .b64 %a<4>;
ld.param.u64 %a0, [p0];
ld.param.u64 %a1, [p1];
ld.param.u32 %r0, [p2];
ld.param.u32 %r1, [p3];
mov.u32 %r2, %ctaid.x;
mov.u32 %r3, %ntid.x;
mov.u32 %r4, %tid.x;
mad.lo.u32 %r2, %r2, %r3, %r4;
setp.ge.u32 %past, %r2, %r0;
@%past ret;
cvt.u64.u32 %a2, %r2;
add.u64 %a0, %a0, %a2;
add.u64 %a1, %a1, %a2;
ld.u8 %r3, [%a1];
xor.b32 %r3, %r3, %r1;
st.u8 [%a0], %r3;
"""
ROW = 4 * KIB
KEPT = 6  # buffers a thread
MODEST = 8 * MIB  # for memory that is dear to make, or that another library will cache
ACTIONS = {}

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class Item(NamedTuple):
    buf: cm.DeviceBuffer
    wanted: np.ndarray
    origin: str


def gpu_libraries():
    found = {}
    for name in () if cm.testing.is_simulated() else ("cupy", "torch"):
        with contextlib.suppress(ImportError):
            found[name] = importlib.import_module(name)
    if "torch" in found and not found["torch"].cuda.is_available():
        del found["torch"]
    return found


class World:
    """What the threads share."""

    def __init__(self, folder, largest, seed):
        self.folder, self.largest = folder, largest
        self.noise = random_bytes(2 * largest, seed)
        self.noise.flags.writeable = False
        self.rows = self.noise[: largest // ROW * ROW].reshape(-1, ROW)
        self.tensors = {f"t{n}": self.noise[n : n + (largest >> 3 * n)] for n in range(6)}
        np.save(folder / "rows.npy", self.rows)
        cm.save(folder / "model.safetensors", self.tensors)
        self.streams = [cm.Stream() for _ in range(6)] + [cm.Stream(blocking=True), 0]
        self.pools = [cm.get_pool(), cm.MemPool(), cm.MemPool(backing="slabs"), cm.DriverMemPool()]
        self.computes = not cm.testing.is_simulated()  # which launches only empty kernels
        ptx = HEADER + entry("flip", "u64", "u64", "u32", "u32", body=XOR * self.computes)
        self.kernel = cm.Module.from_ptx(ptx).function("flip")
        self.libraries = gpu_libraries()
        self.passed = collections.deque()  # items on their way to another thread


def action(weight):
    def add(function):
        ACTIONS[function.__name__] = weight
        return function

    return add


class Actor:
    def __init__(self, world, number, seed):
        self.world, self.number, self.random = world, number, random.Random(f"{seed} {number}")
        self.streams = [cm.Stream() for _ in range(4)]
        self.their_streams = {
            name: library.cuda.Stream(**({"non_blocking": True} if name == "cupy" else {}))
            for name, library in world.libraries.items()
        }
        self.items, self.counts, self.checked = [], collections.Counter(), 0
        absent = {"cupy", "torch"} - set(world.libraries)
        self.weights = {name: weight for name, weight in ACTIONS.items() if name not in absent}

    def do(self, name=None):
        name = name or self.random.choices([*self.weights], [*self.weights.values()])[0]
        getattr(self, name)()
        self.counts[name] += 1

    def finish(self):
        while self.items or self.world.passed:
            self.download()
            self.pass_on(give=False)

    def stream(self):
        return self.random.choice(self.streams if self.chance(0.7) else self.world.streams)

    def place(self):
        pool = self.random.choices(self.world.pools, [5, 3, 1, 1])[0]
        return {"stream": self.stream(), "pool": pool}

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def data(self, largest=None, step=1):
        """Some of the noise, of a size that is as likely in any octave."""
        size = int(min(largest or self.world.largest, self.world.largest) ** self.random.random())
        size = max(size // step, 1) * step
        return self.world.noise[self.random.randrange(self.world.largest) :][:size]

    def keep(self, buf, wanted, origin):
        self.items.append(Item(buf, wanted, origin))
        if len(self.items) > KEPT:
            self.download()

    def source(self, largest=None):
        """Part of a kept buffer, and what it holds."""
        if not self.items:
            self.upload()
        buf, wanted, _ = self.random.choice(self.items)
        start = self.random.randrange(len(wanted)) if self.chance() else 0
        part = slice(start, start + (largest or len(wanted)))
        return buf[part], wanted[part]

    def check(self, got, wanted, what):
        got, wanted = (np.ascontiguousarray(each).reshape(-1).view("u1") for each in (got, wanted))
        assert len(got) == len(wanted), f"{what}: {len(got)} bytes, not {len(wanted)}"
        if _memcmp(got.ctypes.data, wanted.ctypes.data, len(got)):
            wrong = got != wanted
            raise AssertionError(
                f"{what}: {wrong.sum()} of {len(got)} bytes differ, from {wrong.argmax()}"
            )
        self.checked += len(got)

    @action(10)
    def allocate(self):
        """Scribble on memory, which shows up if it was still somebody's."""
        for _ in range(4):
            cm.DeviceBuffer(len(self.data()), **self.place()).memset(0xEE, self.stream())

    @action(20)
    def upload(self):
        make = self.random.choice([cm.DeviceBuffer.from_host, cm.DeviceBuffer.from_host_async])
        route = self.random.choice(["plain", "temporary", "strided", "swapped", "pinned"])
        given = wanted = self.data(step=4 if route == "swapped" else 1)
        if route == "temporary":
            given = wanted.copy()
        elif route == "strided":
            given = wanted = wanted[:: self.random.choice([-1, 2, 3])]
        elif route == "swapped":
            given = wanted.view(">u4")
            wanted = given.astype("<u4").view("u1")
        elif route == "pinned":
            given = cm.PinnedHostBuffer.from_host(wanted)
        self.keep(make(given, **self.place()).view("uint8"), wanted, f"{route} upload")

    @action(15)
    def download(self):
        if not self.items:
            return
        buf, wanted, origin = self.items.pop(self.random.randrange(len(self.items)))
        route = self.random.choice(["new", "pinned", "queued", "strided", "queued pinned"])
        stream = cm.Stream.borrow(self.stream())
        if route in ("new", "pinned"):
            got = buf.to_host(route == "pinned", stream)
        elif route == "queued pinned":
            buf.copy_to_async(got := cm.PinnedHostBuffer(len(wanted)), stream)
            del buf
            got = got.numpy()
        else:
            got = np.empty(len(wanted), "u1")[:: -1 if route == "strided" else 1]
            (buf.copy_to if route == "strided" and self.chance() else buf.copy_to_async)(
                got, stream
            )
            del buf
            stream.synchronize() if self.chance() else stream.on_done(int).result(60)
        self.check(got, wanted, f"{route} download of a {origin}")

    @action(10)
    def overwrite(self):
        """Writes that overlap, each on any stream, must land in the order of the calls."""
        wanted = self.data().copy()
        buf = cm.DeviceBuffer.from_host_async(wanted.copy(), **self.place())
        for _ in range(3):
            start, other = self.random.randrange(len(wanted)), self.random.randrange(len(wanted))
            count = self.random.randint(1, len(wanted) - max(start, other))
            part, elsewhere = slice(start, start + count), slice(other, other + count)
            if self.chance():
                wanted[part] = byte = self.random.randrange(256)
                buf[part].fill(byte, self.stream())
            else:
                buf[part].copy_from(buf[elsewhere], self.stream())
                wanted[part] = wanted[elsewhere].copy()
        self.keep(buf, wanted, "buffer that was overwritten")

    @action(8)
    def copy(self):
        source, wanted = self.source()
        buf = cm.DeviceBuffer(len(wanted), **self.place())
        buf.copy_from_async(source, self.stream())
        self.keep(buf, wanted, "device copy")

    @action(3)
    def other_memory(self):
        source, wanted = self.source(MODEST)
        kind = self.random.choice(["managed", "unpooled", "registered"])
        if kind == "registered":
            pages = np.frombuffer(mmap.mmap(-1, len(wanted)), "u1")
            other = cm.PinnedHostBuffer.register(pages)
        else:
            other = (cm.ManagedBuffer if kind == "managed" else cm.DeviceBuffer.unpooled)(
                len(wanted)
            )
        source.copy_to_async(other, self.stream())
        self.check(other.to_host() if kind == "unpooled" else other.numpy(), wanted, kind)

    @action(10)
    def launch(self):
        source, wanted = self.source()
        buf, key = cm.DeviceBuffer(len(wanted), **self.place()), self.random.randrange(256)
        if not self.world.computes:
            key = 0
            buf.copy_from(source)
        config, numbers = cm.LaunchConfig.covering(len(wanted)), np.uint32([len(wanted), key])
        self.world.kernel.launch(config, buf, source.as_readonly(), *numbers, stream=self.stream())
        self.keep(buf, wanted ^ np.uint8(key), "kernel's result")

    def through(self, name, using):
        """Have a library compute on our memory, and keep the result in its own."""
        (source, wanted), key = self.source(MODEST), self.random.randrange(256)
        with using(self.their_streams[name]):
            theirs = self.world.libraries[name].from_dlpack(source)
            result = theirs ^ (key if name == "torch" else np.uint8(key))
            buf = cm.from_dlpack(result, stream=self.random.choice(self.streams))
        self.keep(buf, wanted ^ np.uint8(key), f"result from {name}")

    @action(6)
    def cupy(self):
        self.through("cupy", lambda stream: stream)

    @action(6)
    def torch(self):
        self.through("torch", self.world.libraries["torch"].cuda.stream)

    @action(3)
    def exchange(self):
        source, wanted = self.source()
        buf = cm.from_dlpack(source, stream=self.stream())
        assert buf.__cuda_array_interface__["data"][0] == source.ptr
        self.keep(buf.copy(self.stream()), wanted, "copy of an import")

    @action(4)
    def pass_on(self, give=True):
        """Leave a buffer for any thread, and take one."""
        with contextlib.suppress(IndexError):
            self.items.append(self.world.passed.popleft())
        if give and self.items:
            self.world.passed.append(self.items.pop(0))

    @action(2)
    def replace_stream(self):
        self.streams.pop(0).close()
        self.streams.append(cm.Stream(priority=self.random.choice([0, -1])))

    @action(1)
    def trim(self):
        self.random.choice([*self.world.pools, cm.pinned_pool()]).trim_to(0)
        if self.chance():
            cm.Device().synchronize()

    @action(1)
    def load(self):
        names = self.random.sample([*self.world.tensors], 2)
        loaded = cm.load(self.world.folder / "model.safetensors", names=names, **self.place())
        for name, buf in loaded.items():
            self.keep(buf, self.world.tensors[name], "loaded tensor")

    @action(0.3)
    def save(self):
        source, wanted = self.source(MODEST)
        cm.save(path := self.world.folder / f"saved{self.number}.npy", source)
        self.check(np.load(path), wanted, "saved file")

    @action(1)
    def loader(self):
        rows = self.world.rows
        source = self.world.folder / "rows.npy" if self.chance(0.7) else rows
        size, steps = self.random.choice([1, 7, 64, 500]), self.random.randint(1, 12)
        options = {"shuffle": self.chance(), "seed": self.random.getrandbits(32), **self.place()}
        with cm.data.Loader((source, np.arange(len(rows))), size, **options) as loader:
            batches = list(itertools.islice(loader, steps))
        numbers = [labels.to_host() for _, labels in batches]
        assert len(set(np.concatenate(numbers))) == min(size * steps, len(rows)), "rows repeat"
        for (batch, _), chosen in zip(batches, numbers, strict=True):
            self.check(batch.to_host(), rows[chosen], "batch")

    @action(1)
    def prefetch(self):
        arrays = [self.data(MODEST) for _ in range(4)]
        with cm.data.prefetch(arrays, **self.place()) as batches:
            for buf, wanted in zip(batches, arrays, strict=True):
                self.keep(buf, wanted, "prefetched batch")
