"""Random programs on several streams give what they would if every call were finished at once.

Launches, graphs, copies, fills, files and raw calls are mixed over every kind of memory, with
views and drops. A NumPy model says what the bytes must be, and the simulator looks for races.
For a longer search, set CUDAMEM_TEST_SEEDS.
"""

import contextlib
import ctypes
import os
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from support import MIB
from support.buffers import StreamOwner, new_streams, settle
from support.kernels import ONE, empty_kernel, launches_go_to

import cudamem as cm

pytestmark = pytest.mark.sim

N = 1024
UNKNOWN = -1
SEEDS = int(os.environ.get("CUDAMEM_TEST_SEEDS", 36))


@dataclass(eq=False)
class Pair:
    """A buffer and its model."""

    buf: object
    model: np.ndarray

    @property
    def on_host(self):
        return isinstance(self.buf, cm.PinnedHostBuffer)

    @property
    def address(self):
        return self.buf.device_ptr if self.on_host else self.buf.ptr

    def __len__(self):
        return len(self.model)

    def __getitem__(self, part):
        return Pair(self.buf[part], self.model[part])


def compare(array, model):
    assert np.array_equal(array[model != UNKNOWN], model[model != UNKNOWN])


class Program:
    def __init__(self, seed, pools, foreign, path):
        self.random, self.pools, self.path = random.Random(seed), pools, path
        self.kernel = empty_kernel("u64", "u64", "u64")
        self.own = new_streams(3)
        self.others = [cm.Device().default_stream, *foreign]
        self.pairs, self.graphs, self.downloads, self.log = [], [], [], []
        self.capturing = []  # the streams of the running capture
        self.aside = False  # for the moment, work goes to the other streams
        self.recorded = []  # what the capture will do to the models

    @property
    def recording(self):
        return bool(self.capturing) and not self.aside

    def stream(self):
        idle = [stream for stream in self.own * 2 + self.others if stream not in self.capturing]
        return self.random.choice(self.capturing if self.recording else idle)

    def effect(self, target, source):
        """Write a value or another model to a model: now, or at each replay."""
        write = partial(np.copyto, target.model, getattr(source, "model", source))
        self.recorded.append(write) if self.recording else write()

    def add(self, buf, contents=UNKNOWN):
        self.log[-1] += f" made {buf}"
        self.pairs.append(Pair(buf, np.full(buf.nbytes, UNKNOWN, "i2")))
        self.effect(self.pairs[-1], contents)  # even if unknown: a graph's blocks are shared
        return self.pairs[-1]

    def pick(self, count, *, host=False):
        """Views of one length. Often they are the buffers themselves."""
        pairs = [each for each in self.pairs if host or not each.on_host] or [self.make()]
        chosen = self.random.choices(pairs, k=count)
        size = min(map(len, chosen)) // self.random.choice([1, 1, 2, 4]) or 1
        for place, each in enumerate(chosen):
            start = self.random.randrange(0, len(each) - size + 1, size // 2 or 1)
            chosen[place] = each if size == len(each) else each[start : start + size]
            self.log[-1] += f" {chosen[place].buf}"
        return chosen

    def make(self):
        stream, value = self.stream(), self.random.randrange(256)
        kinds = [(cm.DeviceBuffer, {"pool": pool}) for pool in [*self.pools, self.pools[0]]]
        kind, options = self.random.choice([*kinds, (cm.ManagedBuffer, {})])
        chance = self.random.random()
        if chance < 0.1 and not self.capturing:
            return self.add(cm.DeviceBuffer.unpooled(N, stream=stream))
        if chance < 0.5:
            return self.add(kind(N, stream=stream, **options))
        return self.add(kind.full(N, value, "u1", stream=stream, **options), value)

    def make_pinned(self):
        self.add(cm.PinnedHostBuffer.zeros(N, mapped=True), 0)

    def clone(self):
        (source,) = self.pick(1)
        self.add(source.buf.copy(self.stream()), source)

    def alias(self):
        """Another name for some bytes, which may be a root buffer of its own."""
        (pair,), stream = self.pick(1), self.stream()
        ways = [
            lambda buf: cm.asbuffer(buf, stream=stream),
            lambda buf: cm.DeviceBuffer.from_ptr(buf.ptr, len(buf), owner=buf[:], stream=stream),
        ]
        self.pairs.append(Pair(self.random.choice(ways)(pair.buf), pair.model))

    def drop(self):
        if self.pairs:
            pair = self.pairs.pop(self.random.randrange(len(self.pairs)))
            self.log[-1] += f" {pair.buf}"
            if self.random.random() < 0.5:
                pair.buf.close()

    def is_raw(self):
        # A graph is not told whose memory a raw address is, and so cannot keep it.
        return not self.recording and self.random.random() < 0.3

    def fill(self):
        (pair,), value = self.pick(1), self.random.randrange(256)
        if self.is_raw():
            cm.memset(pair.address, value, len(pair), stream=self.stream())
        else:
            own = not self.capturing and self.random.random() < 0.3
            pair.buf.memset(value, None if own else self.stream())
        self.effect(pair, value)

    def copy(self):
        target, source = self.pick(2, host=True)
        if target.on_host and source.on_host:
            return
        if self.is_raw():
            cm.memcpy(target.address, source.address, len(target), stream=self.stream())
        elif target.on_host:
            source.buf.copy_to_async(target.buf, self.stream())
        else:
            target.buf.copy_from_async(source.buf, self.stream())
        self.effect(target, source)

    def launch(self):
        target, source = self.pick(2, host=True)
        size = 0 if np.shares_memory(target.model, source.model) else len(target)
        self.kernel.launch(ONE, target.buf, source.buf.as_readonly(), size, stream=self.stream())
        self.effect(target[:size], source[:size])

    def upload(self):
        (pair,), stream = self.pick(1), self.stream()
        array = np.frombuffer(self.random.randbytes(len(pair)), "u1")
        if self.random.random() < 0.2:
            np.save(self.path, array)
            cm.load(self.path, out=pair.buf, stream=stream)
        else:
            self.random.choice([pair.buf.copy_from, pair.buf.copy_from_async])(array, stream)
        self.effect(pair, array)

    def download(self):
        (pair,) = self.pick(1)
        self.downloads.append((np.empty(len(pair), "u1"), pair.model.copy()))
        pair.buf.copy_to_async(self.downloads[-1][0], self.stream())

    def check(self):
        (pair,) = self.pick(1, host=True)
        if isinstance(pair.buf, cm.PinnedHostBuffer | cm.ManagedBuffer):
            array = pair.buf.numpy()
            compare(array, pair.model)
            array[:] = pair.model[:] = self.random.randrange(256)
        else:
            compare(pair.buf.to_host(stream=self.stream()), pair.model)

    def work_beside_the_capture(self):
        """Work on other streams while a capture runs, which takes effect at once."""
        self.aside = True
        try:
            self.run([self.fill, self.copy, self.launch, self.make, self.replay], 2)
        except cm.CudaError as error:  # nothing can follow a bare handle's work until it ends
            assert error.name == "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
        self.aside = False

    def capture(self):
        stream = self.random.choice(self.own)
        with cm.Graph.capture(stream) as graph:
            self.capturing, self.recorded = [stream], []
            if self.random.random() < 0.4:
                self.capturing.append(stream.fork())
            steps = [self.make, self.fill, self.copy, self.clone, self.launch, self.drop] * 2
            steps += [self.alias, self.drop, self.work_beside_the_capture, self.drop_graph]
            self.run(steps, self.random.randrange(1, 12))
            for fork in self.capturing[1:]:
                stream.wait(fork)
        self.log.append("end of the capture")
        self.graphs.append((graph, self.recorded))
        self.capturing = []

    def replay(self):
        if self.graphs:
            graph, writes = self.random.choice(self.graphs)
            graph.launch(self.stream() if self.capturing or self.random.random() < 0.5 else None)
            for write in writes:
                write()

    def drop_graph(self):
        if self.graphs:
            self.graphs.pop(self.random.randrange(len(self.graphs)))

    def replace_stream(self):
        self.own.pop(self.random.randrange(3)).close()
        self.own.append(cm.Stream())

    def disturb(self):
        stream, choice = self.random.choice(self.own), self.random.randrange(8)
        self.log[-1] += f" {choice}"
        if choice < 3:
            stream.synchronize()
        elif choice < 5:
            self.random.choice(self.pools).trim_to(0)
        elif choice == 5:
            self.pools[0].sleep()
            self.pools[0].wake()
        elif choice == 6:
            stream.launch_host_function([self.pairs.pop() for _ in self.pairs[:1]].clear)  # a drop

    def run(self, steps, count):
        for step in self.random.choices(steps, k=count):
            self.log.append(step.__name__)
            with contextlib.suppress(cm.OutOfMemoryError):
                step()
            assert cm.testing.races() == []

    def main(self):
        often = [self.make, self.fill, self.copy, self.launch, self.drop, self.replay]
        seldom = [self.make_pinned, self.alias, self.clone, self.upload, self.download, self.check]
        seldom += [self.capture, self.drop_graph, self.replace_stream, self.disturb, self.drop]
        self.run(often * 2 + seldom, 150)
        for pair in self.pairs:
            compare(pair.buf.numpy() if pair.on_host else pair.buf.to_host(), pair.model)
        cm.Device().synchronize()
        for array, model in self.downloads:
            compare(array, model)


@pytest.fixture
def copying_kernels(cuda):
    """Launches copy their second argument to their first, where the race checker sees it."""

    def copy(stream, values):
        target, source, size = (ctypes.c_uint64.from_address(values[n]).value for n in range(3))
        return size and cuda.status("cuMemcpyAsync", target, source, size, stream)

    with launches_go_to(copy):
        yield


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_matches_its_model(seed, pool, scope, tmp_path, copying_kernels):
    foreign = [scope.stream(), StreamOwner(scope.stream())]
    with contextlib.ExitStack() as stack:
        pools = [pool, stack.enter_context(cm.DriverMemPool())]
        if seed % 3 == 0:
            pools.append(stack.enter_context(cm.MemPool(backing="slabs", debug=seed % 2)))
        if seed % 4 == 1:  # so short of room that streams and captures must share blocks
            pool.max_size = 2 * MIB
            ballast = pool.allocate(2 * MIB - 6 * N)
        program = Program(seed, pools, foreign, tmp_path / "upload.npy")
        try:
            program.main()
        finally:
            print(*program.log, sep="\n")
        program = ballast = None  # noqa: F841
        for _ in range(4):  # owners let go of buffers, which have owners
            settle()
        assert [each.stats().allocations for each in pools] == [0] * len(pools)
