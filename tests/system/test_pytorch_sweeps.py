"""The sweeps of test_faults.py and test_misuse.py, for the calls that need PyTorch.

It takes seconds to import, so both are forked from one process that has it.
"""

from importlib.util import find_spec

import pytest
from support import misuse
from support.peer import Peer

pytestmark = [pytest.mark.sim, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]


@pytest.fixture(scope="module")
def parent():
    with Peer() as peer:
        peer("from support import misuse_checkpoints")
        peer("from support.faults import checkpoints, kit, sweep")
        peer("os.fsync = lambda descriptor: None")  # hundreds of them take seconds
        yield peer
        peer.kill()  # as PyTorch takes a second to exit


def in_a_child(parent, function, *args):
    return parent(f"sweep.in_a_child({function}, *args, **env)", args=args, env=misuse.SIMULATOR)


def test_any_driver_call_may_fail(parent):
    names = parent("list(kit.SCENARIOS)")
    assert names
    for name in names:
        problem = in_a_child(parent, "sweep.sweep", name)
        assert not problem, f"in {name}: {problem}"


def test_bad_arguments_odd_tensors_and_bad_moments(parent, tmp_path):
    problem = in_a_child(parent, "misuse_checkpoints.main", *misuse.sample(0.05), tmp_path)
    assert not problem, f"{problem}\nlast in {misuse.last_call(tmp_path)}"
