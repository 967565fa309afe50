"""Compiling and caching PyTorch's allocator, with stand-ins for PyTorch and the compiler."""

import dataclasses
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python, run_script
from support.standins import write_files

from cudamem.adapters import torch_build

# Stands in for g++: counts its runs, and writes its output slowly.
COMPILER = """
import sys, time
with open(sys.argv[0] + ".runs", "a") as runs:
    runs.write("x")
with open(sys.argv[0] + ".options", "w") as options:
    options.write(" ".join(sys.argv))
with open(sys.argv[sys.argv.index("-o") + 1], "w", buffering=1) as output:
    output.write("first half\\n")
    if "--fail" in sys.argv or ("--no-copies" in sys.argv and output.name.endswith("copies.o")):
        sys.exit("no such member")
    time.sleep(0.1)
    output.write("second half\\n")
"""
HEADER = """
class CUDAAllocator {
  virtual void setNoSplit() = 0;  // but no markCaptureBegin
};
struct MemPool { bool use_on_oom; };
"""
WHOLE = "first half\nsecond half\n"


class TestBuild:
    @pytest.fixture
    def target(self, tmp_path, monkeypatch):
        files = {
            "torch/include/ATen/core/CachingHostAllocator.h": "",
            "torch/include/c10/core/Allocator.h": "",
            "torch/include/c10/cuda/CUDACachingAllocator.h": HEADER,
            "nvidia/cu99/include/cuda_runtime_api.h": "#define CUDART_VERSION  99010\n",
            "compiler.py": COMPILER,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("CXX", f"'{sys.executable}' '{tmp_path / 'compiler.py'}'")
        return torch_build.Target(tmp_path / "torch", "2.11.0", 99, True)

    def test_compiles_once_and_then_needs_no_compiler(self, target, tmp_path, monkeypatch):
        library = torch_build.build(target)
        monkeypatch.setenv("CXX", "no-such-compiler")
        assert torch_build.build(target) == library
        assert list((tmp_path / "cache" / "cudamem").iterdir()) == [library]
        assert (tmp_path / "compiler.py.runs").read_text() == "xxx"  # two files, and the link

    def test_another_version_abi_or_source_compiles_again(self, target, tmp_path, monkeypatch):
        changes = [{}, {"version": "2.12.0"}, {"cxx11_abi": False}]
        built = {torch_build.build(dataclasses.replace(target, **change)) for change in changes}
        sources = shutil.copytree(torch_build.SOURCES, tmp_path / "sources")
        (sources / "ledger.hpp").write_text("")
        monkeypatch.setattr(torch_build, "SOURCES", sources)
        assert len(built | {torch_build.build(target)}) == 4

    def test_features_come_from_the_class_and_not_from_comments(self, target, tmp_path):
        torch_build.build(dataclasses.replace(target, version="2.9.0a0+git1234 (abc)"))
        options = (tmp_path / "compiler.py.options").read_text().split()
        assert [option for option in options if "HAS_" in option] == ["-DHAS_setNoSplit"]
        assert "-DTORCH_RELEASE=209" in options

    def test_several_processes_each_get_a_whole_library(self, target):
        script = f"""
            from pathlib import PosixPath
            from cudamem.adapters.torch_build import Target, build
            print(build({target!r}).read_text(), end="")
        """
        with ThreadPoolExecutor(3) as executor:
            assert list(executor.map(run_script, [script] * 3)) == [WHOLE] * 3
        assert len(os.listdir(torch_build.cache_folder())) == 1

    def test_a_failure_shows_the_compilers_words_and_leaves_nothing(self, target, monkeypatch):
        monkeypatch.setenv("CXX", os.environ["CXX"] + " --fail")
        with pytest.raises(RuntimeError, match="(?s)could not compile.*2.11.0.*no such member"):
            torch_build.build(target)
        assert os.listdir(torch_build.cache_folder()) == []

    def test_a_pytorch_without_the_copy_hook_gets_the_allocator(
        self, target, tmp_path, monkeypatch
    ):
        monkeypatch.setenv("CXX", os.environ["CXX"] + " --no-copies")
        assert torch_build.build(target).read_text() == WHOLE
        linked = (tmp_path / "compiler.py.options").read_text()
        assert "allocator.o" in linked and "copies.o" not in linked

    @pytest.mark.parametrize("named", ["", "no-such-compiler"])
    def test_no_compiler(self, target, tmp_path, monkeypatch, named):
        monkeypatch.setenv("CXX", named)
        monkeypatch.setenv("PATH", str(tmp_path))
        with pytest.raises(RuntimeError, match=rf"C\+\+ compiler.*{named}.*apt install g\+\+"):
            torch_build.build(target)

    def test_no_pytorch_headers(self, target, tmp_path):
        with pytest.raises(RuntimeError, match="PyTorch's C.. headers.*pip install torch"):
            torch_build.build(dataclasses.replace(target, folder=tmp_path))

    def test_cuda_headers_must_be_of_pytorchs_major_version(self, target, tmp_path, monkeypatch):
        monkeypatch.setenv("CUDA_HOME", str((tmp_path / "nvidia/cu99").rename(tmp_path / "cuda")))
        assert torch_build.build(target).read_text() == WHOLE
        with pytest.raises(RuntimeError, match=r"pip install 'nvidia-cuda-runtime==98\.\*'"):
            torch_build.build(dataclasses.replace(target, cuda_major=98))

    def test_a_cache_that_cannot_be_written(self, target, tmp_path):
        (tmp_path / "cache").touch()
        with pytest.raises(RuntimeError, match="cannot write.*XDG_CACHE_HOME"):
            torch_build.build(target)

    def test_the_cache_is_in_the_home_folder_by_default(self, tmp_path, monkeypatch):
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        assert torch_build.cache_folder() == tmp_path / ".cache" / "cudamem"


TORCH = """
from types import SimpleNamespace as Fake
__version__, version = {release!r}, Fake(cuda={cuda!r}, git_version="abc")
cuda = Fake(get_allocator_backend=lambda: {backend!r})
compiled_with_cxx11_abi = lambda: True
"""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"release": "2.7.1+cu128"}, "cudamem needs PyTorch 2.8 or newer, and this is 2.7"),
        ({"backend": "pluggable"}, "the program has chosen PyTorch's pluggable allocator"),
        ({"uncached": "1"}, "PYTORCH_NO_CUDA_MEMORY_CACHING asks for no pool"),
        ({"cuda": None}, "PyTorch 2.11.0 was built without CUDA"),
    ],
)
def test_a_pytorch_that_cannot_take_the_shim_keeps_its_allocator(tmp_path, change, message):
    facts = {"release": "2.11.0", "cuda": "13.0", "backend": "native", "uncached": None} | change
    write_files(tmp_path, {"torch/__init__.py": TORCH.format(**facts)})
    env = {"PYTHONPATH": tmp_path, "CXX": "no-such-compiler"}
    env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = facts["uncached"]
    named = run_python("-c", "import cudamem; cudamem.install('torch')", **env)
    assert named.stderr.endswith(f"RuntimeError: {message}\n")
    bare = run_python("-c", "import cudamem; cudamem.install(); import torch; print('on')", **env)
    line = f"cudamem: torch keeps its own allocator: {message}\n" if facts["cuda"] else ""
    assert (bare.stdout, bare.stderr) == ("on\n", line)
