"""UCX and NCCL, which take an array for one driver allocation, deliver the right bytes."""

import importlib.util
from pathlib import Path

import pytest
from support import run_python, run_script
from support.native import SOURCES, compile_c

REPORT = """
import os
print(cm.MemPool().backing, os.environ.get("UCX_TLS"), os.environ["NCCL_GRAPH_REGISTER"])
"""


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (None, "pages ^cuda_ipc"),
        ("all", "pages ^cuda_ipc"),
        ("^ib", "pages ^ib,cuda_ipc"),
        ("^cuda_ipc", "pages ^cuda_ipc"),
        ("tcp,cuda_copy", "pages tcp,cuda_copy"),
        ("tcp,cuda", "slabs tcp,cuda"),
        ("cuda_ipc,cuda_copy", "slabs cuda_ipc,cuda_copy"),
    ],
)
def test_exporting_is_turned_off_unless_the_user_chose_it(chosen, expected):
    assert run_script(REPORT, UCX_TLS=chosen, NCCL_GRAPH_REGISTER=None) == f"{expected} 0\n"


def test_slabs_are_chosen_once_ucx_is_loaded(tmp_path):
    (tmp_path / "empty.c").write_text("int version;")
    compile_c("-shared", tmp_path / "empty.c", "-o", tmp_path / "libucp.so.0")
    script = f"import ctypes; ctypes.CDLL({str(tmp_path / 'libucp.so.0')!r})" + REPORT
    assert run_script(script, UCX_TLS=None, NCCL_GRAPH_REGISTER=None) == "slabs None 0\n"


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_array_crosses_between_processes_by_ucx(tmp_path, when):
    pytest.importorskip("cupy")
    found = importlib.util.find_spec("libucx") or pytest.skip("needs the libucx wheel")
    home, library = Path(found.origin).parent, tmp_path / "over_ucx.so"
    options = ["-shared", "-fPIC", "-I", home / "include", SOURCES / "over_ucx.c"]
    compile_c(*options, home / "lib" / "libucp.so.0", "-o", library)
    # As UCX chooses by itself between GPUs that NVLink joins.
    settings = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_RNDV_SCHEME": "get_zcopy"}
    settings |= {"UCX_TLS": None, "UCX_LOG_FILE": "stderr", "UCX_LOG_LEVEL": "debug"}
    done = run_python("-m", "support.ucx_peer", library, when, **settings)
    assert done.stdout == "0 wrong\n", done.stderr
    # Where the machine cannot share a page, UCX tries with the first one and then goes round.
    assert "failed to open ipc mem handle" not in done.stderr
