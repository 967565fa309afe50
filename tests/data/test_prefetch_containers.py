"""prefetch gives each batch back in its own type, with its dense arrays on the GPU."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from support.loaders import lists, numbered

import cudamem as cm
from cudamem.data import Loader, prefetch


@dataclasses.dataclass
class Plain:
    x: object
    name: str = "plain"

    def __post_init__(self):
        self.made_with = type(self.x)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Tagged(list):
    pass


class Row(tuple):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.x = x


class Locked(dict):
    __setitem__ = None
    __getattr__ = dict.__getitem__


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def output(torch):
    return "cudamem" if cm.testing.is_simulated() else "torch"


def on_host(array):
    assert isinstance(array, cm.DeviceBuffer) or array.is_cuda
    return cm.asbuffer(array).to_host().tolist()


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Plain, lambda batch: batch.x),
        (Frozen, lambda batch: batch.x),
        (lambda x: types.SimpleNamespace(x=x), lambda batch: batch.x),
        (lambda x: Row([x]), lambda batch: batch[0]),
        (lambda x: Attributes(x=x), lambda batch: batch.x),
        (Mirrored, lambda batch: batch.x),
        (lambda x: Locked(x=x), lambda batch: batch.x),
        (lambda x: Tagged([x]), lambda batch: batch[0]),
        (lambda x: collections.deque([x], 3), lambda batch: batch[0]),
        (lambda x: collections.UserList([x]), lambda batch: batch[0]),
        (lambda x: collections.OrderedDict(x=x), lambda batch: batch["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda batch: batch["x"]),
        (lambda x: {"deep": [Frozen((Plain(x),))]}, lambda batch: batch["deep"][0].x[0].x),
    ],
)
def test_the_type_is_kept_and_the_users_batch_is_unchanged(wrap, unwrap):
    array = numbered(3)
    [got] = prefetch([batch := wrap(array)])
    assert (type(got), lists([unwrap(got)])) == (type(batch), [[0, 1, 2]])
    assert unwrap(batch) is array


def test_a_container_that_is_refilled_keeps_each_batchs_other_fields():
    def refill():
        batch = Plain(None)
        for number in range(4):
            batch.x, batch.name = np.array([number]), str(number)
            yield batch

    got = list(prefetch(refill(), depth=4))
    assert [(batch.name, *lists([batch.x])) for batch in got] == [(str(n), [n]) for n in range(4)]


def test_a_container_that_holds_itself():
    batch = {"x": numbered(2)}
    batch["self"] = batch
    [got] = prefetch([batch])
    assert lists([got["x"]]) == [[0, 1]] and got["self"] is batch


def test_a_loaders_sources_can_be_in_a_dataclass():
    [got] = Loader(Frozen(numbered(3)), 3)
    assert lists([got.x]) == [[0, 1, 2]]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu(torch, output):
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_sequence([torch.ones(2), torch.zeros(3)], enforce_sorted=False)
    [got] = prefetch([packed], output=output)
    assert isinstance(got, rnn.PackedSequence) and got.batch_sizes is packed.batch_sizes
    assert (on_host(got.data), on_host(got.sorted_indices)) == ([0, 1, 0, 1, 0], [1, 0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_cannot_be_uploaded_pass_through(torch, output):
    dense = torch.eye(2)
    rest = [
        dense.to_sparse(),
        dense.to_sparse_csr(),
        dense.to("meta"),
        torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8),
        torch.nested.nested_tensor([dense[0], dense[1, :1]]),
        torch.nested.nested_tensor([dense[0], dense[1, :1]], layout=torch.jagged),
        torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
        dense.shape,
    ]
    [(first, got)] = prefetch([(dense, rest)], output=output)
    assert on_host(first) == [[1, 0], [0, 1]]
    assert all(ours is theirs for ours, theirs in zip(got, rest, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_tensordict(torch, device):
    TensorDict = pytest.importorskip("tensordict").TensorDict
    batch = TensorDict({"x": torch.arange(2), "in": {"y": torch.ones(2, 1)}}, [2], device=device)
    batch["name"] = "text"
    [got] = prefetch([batch], output="torch")
    assert (type(got), got.batch_size, got["name"]) == (TensorDict, (2,), "text")
    assert (on_host(got["x"]), on_host(got["in", "y"])) == ([0, 1], [[1], [1]])
    assert batch["x"].is_cpu


@pytest.mark.gpu
def test_a_tokenizers_encoding(torch):
    kind = pytest.importorskip("transformers").BatchEncoding
    [got] = prefetch([kind({"input_ids": torch.arange(3)})], output="torch")
    assert (type(got), on_host(got.input_ids)) == (kind, [0, 1, 2])
