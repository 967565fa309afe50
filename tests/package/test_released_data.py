"""What each release stored still opens, whole. They wrote released/; never edit those files."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import TESTS
from support.bench import importable
from support.buffers import assert_same
from support.loaders import joined
from support.native import SOURCES, Client, build

import cudamem as cm
from cudamem.cli.plot import history

RELEASED = TESTS / "released"
GRID = np.arange(12, dtype="int32").reshape(3, 4)


class Moved(pickle.Unpickler):
    """A source's pickle holds absolute paths, and its files now lie beside it."""

    def find_class(self, module, name):
        found = super().find_class(module, name)
        if (module, name) != ("cudamem.data.sources", "restore"):
            return found

        def restore(version, kind, origins, *rest):
            here = [str(RELEASED / Path(o).name) if isinstance(o, str) else o for o in origins]
            return found(version, kind, here, *rest)

        return restore


def unpickled(name):
    with open(RELEASED / f"{name}.pickle", "rb") as file:
        return Moved(file).load()


def test_buffers():
    found = unpickled("buffers")
    kinds = {name: (type(buf), buf.readonly) for name, buf in found.items()}
    assert kinds == {
        "device": (cm.DeviceBuffer, False),
        "readonly": (cm.DeviceBuffer, True),
        "bfloat16": (cm.DeviceBuffer, False),
        "pinned": (cm.PinnedHostBuffer, False),
        "managed": (cm.ManagedBuffer, False),
    }
    for name in ("device", "readonly", "managed"):
        assert_same(found[name].to_host(), GRID)
    assert_same(found["pinned"].numpy(), GRID)
    assert found["pinned"].flags == cm.HostFlags.PORTABLE | cm.HostFlags.MAPPED
    assert_same(found["bfloat16"].to_host(), np.full(3, 1.5, "bfloat16"))


def test_sources():
    found = unpickled("sources")
    rows = joined(cm.data.Loader(found["rows"], 4))
    assert_same(rows, np.arange(24, dtype="int32").reshape(6, 2, 2))
    ((inputs, targets),) = cm.data.Loader(found["tokens"], 10)
    windows = np.array([0, 4, 8, 12, 20, 24])[:, None] + np.arange(4)
    assert_same(inputs.to_host(), windows)
    assert_same(targets.to_host(), windows + 1)


def test_plain_values():
    device, config, *enums, stats, properties, pointer, shortage, refusal = unpickled("values")
    assert device == cm.Device(0)
    assert (config.grid, config.block, config.shared_mem) == ((2, 3, 1), (64, 1, 1), 128)
    assert enums == [
        cm.HostFlags.MAPPED,
        cm.DeviceAttribute.L2_CACHE_SIZE,
        cm.DeviceFlags(4),
        cm.CaptureStatus.ACTIVE,
        cm.Access.READ,
        cm.Location.host(),
        cm.Advice.SET_READ_MOSTLY,
        cm.CacheConfig.PREFER_SHARED,
    ]
    assert (type(stats), stats.by_owner) == (cm.PoolStats, {"cudamem": 3 * 2**20})
    assert (type(properties), properties.warp_size) == (cm.DeviceProperties, 32)
    assert pointer == cm.pointer_info(0)
    assert (type(shortage), str(shortage)) == (cm.OutOfMemoryError, "why")
    assert (type(refusal), refusal.log, refusal.code) == (cm.CompileError, "log", 218)


def test_a_loaders_state_and_its_shuffle():
    saved = json.loads((RELEASED / "loader_state.json").read_text())
    loader = cm.data.Loader(np.arange(50), 8, shuffle=True)
    loader.load_state_dict(saved["state"])
    assert joined(loader).tolist() == saved["rest_of_epoch"]
    assert joined(loader).tolist() == saved["next_epoch"]


@pytest.mark.parametrize("number", range(3))
def test_subsets_mixes_and_documents_with_their_states(number):
    saved = json.loads((RELEASED / "loader_states_2.json").read_text())[number]
    loader = cm.data.Loader(unpickled("arranged_sources")[saved["source"]], 2, **saved["options"])
    loader.load_state_dict(saved["state"])
    assert [batch["input_ids"].to_host().tolist() for batch in loader] == saved["rest_of_epoch"]


@pytest.mark.parametrize("name", ["trace.csv", "trace.csv.gz"])
def test_traces(name):
    past = history(str(RELEASED / name))
    assert {owner: used.tolist() for owner, used in past.used.items()} == {
        "cudamem": [0, 3 * 2**20, 3 * 2**20],
        "weights": [1000, 1000, 0],
    }
    assert past.reserved.tolist() == [2 * 2**20, 4 * 2**20, 4 * 2**20]


def test_benchmark_results():
    with importable():
        from suite import documents, table
    (row,) = (document := documents.read(RELEASED / "benchmark.json"))["rows"]
    assert [cell["library"] for cell in row["cells"]] == ["cudamem", "cudamem", "cupy"]
    assert "4.68x cupy" in table.render(document)


@pytest.mark.parametrize("headers", [".", "c_table_2"])
def test_a_module_compiled_against_a_released_c_table(tmp_path, headers):
    source = tmp_path / "from_c.c"
    source.write_text((SOURCES / source.name).read_text().replace("<cudamem.h>", '"cudamem.h"'))
    client = Client(build(source, tmp_path, "-iquote", RELEASED / headers))
    api, ptr = client.api, client.allocate(1000)
    assert api.record_stream(client.address, ptr, 0) == 0
    assert api.set_limit(client.address, 1500) == 0
    assert api.allocate(client.address, 1000) == (2, 0)
    client.free(ptr)
    assert (client.stats()["used_high"], client.stats()["limit"]) == (1000, 1500)
    assert api.reset_peaks(client.address) == api.trim(client.address) == 0
    assert client.stats()["used_high"] == 0
