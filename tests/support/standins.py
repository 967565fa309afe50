"""Stand-ins for other libraries: just the parts that cudamem's adapters touch."""

import textwrap

CUPY = {
    "cupy_backends/__init__.py": "",
    "cupy_backends/cuda/__init__.py": "",
    "cupy_backends/cuda/stream.py": "",
    "cupy/__init__.py": """
        from cupy import cuda

        _pool, _pinned_pool = cuda.MemoryPool(), cuda.PinnedMemoryPool()

        def get_default_memory_pool():
            return _pool

        def get_default_pinned_memory_pool():
            return _pinned_pool

        # Last, as in CuPy: whoever installs any sooner is overruled.
        cuda.set_allocator(_pool.malloc)
        cuda.set_pinned_memory_allocator(_pinned_pool.malloc)
    """,
    "cupy/cuda/memory_hook.py": """
        import collections, threading

        _local = threading.local()

        def get_memory_hooks():
            return vars(_local).setdefault("hooks", collections.OrderedDict())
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
        from cupy.cuda import memory, memory_hook, runtime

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

        class MemoryPool:  # a test sets the figures
            __slots__ = ("used", "free", "limit")

            def __init__(self):
                self.used = self.free = self.limit = 0

            def malloc(self, size):
                return "CuPy's own"

            def used_bytes(self):
                return self.used

            def free_bytes(self):
                return self.free

            def total_bytes(self):
                return self.used + self.free

            def n_free_blocks(self):
                return int(self.free > 0)

            def free_all_blocks(self, stream=None):
                self.free = 0

            def set_limit(self, size=None, fraction=None):
                self.limit = size or 0

            def get_limit(self):
                return self.limit

        class PinnedMemoryPool:
            __slots__ = ()

            def malloc(self, size):
                return "CuPy's own pinned"

            def n_free_blocks(self):
                return 0

            def free_all_blocks(self):
                pass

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
