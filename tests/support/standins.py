"""Stand-ins for other libraries: just the parts that cudamem's adapters touch."""

import textwrap

CUPY = {
    "cupy_backends/__init__.py": "",
    "cupy_backends/cuda/__init__.py": "",
    "cupy_backends/cuda/stream.py": "",
    "cupy/__init__.py": """
        from types import SimpleNamespace
        from cupy import cuda

        def get_default_pinned_memory_pool():
            return SimpleNamespace(malloc=cuda.own_pinned_allocator)

        # Last, as in CuPy: whoever installs any sooner is overruled.
        cuda.set_allocator(cuda.own_allocator)
        cuda.set_pinned_memory_allocator(cuda.own_pinned_allocator)
    """,
    "cupy/cuda/memory.py": """
        class OutOfMemoryError(MemoryError):
            def __init__(self, size, total, limit=0):
                super().__init__(size, total, limit)
    """,
    "cupy/cuda/runtime.py": """
        class CUDARuntimeError(RuntimeError):
            def __init__(self, status):
                self.status = status
    """,
    "cupy/cuda/__init__.py": """
        from types import SimpleNamespace
        from cupy.cuda import memory, runtime

        current_stream = SimpleNamespace(ptr=0)

        class UnownedMemory:
            def __init__(self, ptr, size, owner, device_id=-1):
                self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id

        class MemoryPointer:
            def __init__(self, mem, offset):
                self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

        class PinnedMemoryPointer:
            def __init__(self, mem, offset):
                self.mem, self.ptr = mem, mem.ptr + offset

            def size(self):
                return self.mem.size

        def own_allocator(size):
            return "CuPy's own"

        def own_pinned_allocator(size):
            return "CuPy's own pinned"

        def get_current_stream(device_id=-1):
            return current_stream

        def get_allocator():
            return alloc

        def set_allocator(allocator):
            global alloc
            alloc = allocator

        def set_pinned_memory_allocator(allocator):
            global alloc_pinned_memory
            alloc_pinned_memory = allocator
    """,
}


def write_files(folder, files):
    """Write each text, dedented, at its relative path."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
