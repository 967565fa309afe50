"""The shape of a launch."""

cimport cython

from cudamem.driver.cuda cimport CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime

from cudamem.runtime.options import parse_integer, parse_size

cdef tuple _GRID_LIMITS = (2 ** 31 - 1, 65535, 65535)
cdef tuple _BLOCK_LIMITS = (1024, 1024, 64)


cdef tuple _dimensions(object value, str name, tuple limits):
    cdef list given = list(value) if isinstance(value, (tuple, list)) else [value]
    cdef list sizes = [1, 1, 1]
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} must have one to three dimensions, not {len(given)}")
    for axis, size in enumerate(given):
        sizes[axis] = size if type(size) is int else parse_integer(size, f"a {name} dimension")
        if not 1 <= sizes[axis] <= limits[axis]:
            raise ValueError(f"{name} must be from 1 to {limits[axis]} along {'xyz'[axis]}, "
                             f"not {sizes[axis]}")
    return tuple(sizes)


cdef tuple _block(object block):
    cdef tuple sizes = _dimensions(block, "block", _BLOCK_LIMITS)
    if sizes[0] * sizes[1] * sizes[2] > MAX_THREADS:
        raise ValueError(f"a block has at most {<int>MAX_THREADS} threads, and {sizes} has more")
    return sizes


cdef int block_threads(object block) except -1:
    x, y, z = _block(block)
    return x * y * z


cdef int shared_bytes(object size) except -1:
    if type(size) is not int or size < 0:
        size = parse_size(size, "shared_mem")
    if size >= 1 << 30:
        raise ValueError(f"no GPU has {size} bytes of shared memory")
    return size


@cython.final
cdef class LaunchConfig:
    """How many blocks a kernel runs on, and how many threads each has. It cannot be changed.

    `grid`, `block` and `cluster` are integers or tuples of up to three; `grid` and `cluster` count
    blocks. `shared_mem` is each block's dynamic shared memory in bytes.
    """

    def __cinit__(self, grid, block, shared_mem=0, cluster=None):
        cdef RuntimeLock _runtime = lock_runtime()
        grid = _dimensions(grid, "grid", _GRID_LIMITS)
        self.raw.gridDimX, self.raw.gridDimY, self.raw.gridDimZ = grid
        self.raw.blockDimX, self.raw.blockDimY, self.raw.blockDimZ = _block(block)
        self.raw.sharedMemBytes = shared_bytes(shared_mem)
        if cluster is None:
            return
        cluster = _dimensions(cluster, "cluster", _GRID_LIMITS)
        if any([blocks % size for blocks, size in zip(grid, cluster)]):
            raise ValueError(f"a grid of {grid} is not a whole number of clusters of {cluster}")
        self.attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        self.attribute.cluster_x, self.attribute.cluster_y, self.attribute.cluster_z = cluster
        self.raw.attrs = &self.attribute
        self.raw.numAttrs = 1

    @classmethod
    def covering(cls, size, block=256, shared_mem=0):
        """Return the smallest 1-D launch, of one block at least, with a thread for each item."""
        cdef RuntimeLock _runtime = lock_runtime()
        size = parse_integer(size, "size")
        if size < 0:
            raise ValueError(f"size must not be negative, and is {size}")
        threads = block_threads(parse_integer(block, "block"))
        return cls(max((size + threads - 1) // threads, 1), threads, shared_mem)

    @property
    def grid(self):
        """The number of blocks along x, y and z."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.raw.gridDimX, self.raw.gridDimY, self.raw.gridDimZ

    @property
    def block(self):
        """The number of threads in a block along x, y and z."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.raw.blockDimX, self.raw.blockDimY, self.raw.blockDimZ

    @property
    def shared_mem(self):
        """The bytes of dynamic shared memory in each block."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.raw.sharedMemBytes

    @property
    def cluster(self):
        """The number of blocks in a cluster along x, y and z, or None."""
        cdef RuntimeLock _runtime = lock_runtime()
        if self.raw.numAttrs == 0:
            return None
        return self.attribute.cluster_x, self.attribute.cluster_y, self.attribute.cluster_z

    def __reduce__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return LaunchConfig, (self.grid, self.block, self.shared_mem, self.cluster)

    def __eq__(self, other):
        cdef RuntimeLock _runtime = lock_runtime()
        if not isinstance(other, LaunchConfig):
            return NotImplemented
        return self.__reduce__() == other.__reduce__()

    def __hash__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        return hash(self.__reduce__())

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        shared = f", shared_mem={self.shared_mem}" if self.shared_mem else ""
        cluster = f", cluster={self.cluster}" if self.cluster else ""
        return f"LaunchConfig(grid={self.grid}, block={self.block}{shared}{cluster})"
