"""CUDA tensors sent through torch.multiprocessing."""

import functools
import os
from unittest import mock

import torch
import torch.multiprocessing

from support import MIB
from support.torch_checks import both, run_checks
from support.torch_checks.helpers import assert_pooled, empty


def ends(tensor):
    return tensor.reshape(-1)[:2].cpu().tolist() + tensor.reshape(-1)[-2:].cpu().tolist()


def overwrite(tensor):
    before = ends(tensor)
    tensor.copy_(torch.full(tensor.shape, 9, dtype=tensor.dtype))
    torch.cuda.synchronize()
    return before


def make(value):
    return torch.full((MIB,), value).cuda()


def share_a_storage(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def serve(connection):
    while (request := connection.recv()) is not None:
        answer = request[0](*request[1:])
        del request
        connection.send(answer)
        del answer


class Worker:
    def __init__(self):
        context = torch.multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, *request):
        self.connection.send(request)
        return self.connection.recv()

    def finish(self):
        self.connection.send(None)
        self.process.join()
        return self.process.exitcode


@functools.cache
def workers():
    """One that inherits the run, and one that keeps PyTorch's allocator."""
    inheriting = Worker()
    with mock.patch.dict(os.environ, CUDAMEM_INSTALL=""):
        return inheriting, Worker()


@both
def both_sides_see_writes():
    results = []
    for worker in workers():
        for size in (4, 1000, 20 * MIB):
            tensor = torch.arange(size, dtype=torch.int32).cuda()
            assert_pooled()
            results.append([worker(overwrite, tensor[2:]), ends(tensor), worker(ends, tensor)])
    return results


@both
def views_share_their_storage():
    tensor = make(3)
    return [worker(share_a_storage, tensor[:10], tensor[10:]) for worker in workers()]


@both
def the_sender_may_drop_its_tensor():
    results = []
    for worker in workers():
        for value in range(4):
            worker.connection.send((ends, make(value)))
            others = [make(-1) for _ in range(3)]
            results.append(worker.connection.recv())
            del others
    return results, [empty(200 * MIB).nbytes, torch.cuda.memory_allocated()]


@both
def from_the_worker():
    return [ends(worker(make, value)) for worker in workers() for value in (5, 6)]


@both
def from_a_mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.full((100,), value).cuda() for value in range(3)]
    return [[worker(ends, tensor) for tensor in tensors] for worker in workers()]


@both
def after_queued_work():
    tensor = make(0)
    torch.cuda._sleep(200_000_000)
    tensor += 4
    return workers()[0](ends, tensor)


@both
def the_workers_end_cleanly():
    assert [worker.finish() for worker in workers()] == [0, 0]


if __name__ == "__main__":
    run_checks()
