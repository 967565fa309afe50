"""Kernels: launching them, and asking the driver about them."""

from cpython.mem cimport PyMem_Free
from libc.stdint cimport uintptr_t

from cudamem.buffers.base cimport Buffer, root_of
from cudamem.buffers.operation cimport LONG, Operation, after_queueing, begin, end, use
from cudamem.driver.cuda cimport (
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_SUCCESS,
    CUfunc_cache,
    CUfunction_attribute,
    CUlaunchConfig,
    CUoccupancyB2DSize,
    CUresult,
    CUstream,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu, fail
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.kernels.arguments cimport (
    FLOAT,
    INTEGER,
    RECORD,
    UNTYPED,
    Arguments,
    Parameter,
    Sort,
    choose_launch_stream,
    pack,
)
from cudamem.kernels.code cimport BORROWED_CODE, before_running, new_code, note_run, parse_borrowed
from cudamem.kernels.config cimport MAX_THREADS, LaunchConfig, block_threads, shared_bytes
from cudamem.runtime.device cimport resolve_device
from cudamem.runtime.stream cimport Stream
from cudamem.runtime.sync.registry cimport enter_relaxed

from cudamem.kernels.enums import CacheConfig, FunctionAttribute
from cudamem.kernels.names import parameter_kinds
from cudamem.runtime.options import parse_enum, parse_integer


cdef extern from * nogil:
    """
    // The driver's callback has no argument of ours, and runs on the calling thread.
    static thread_local const size_t* shared_by_warps;
    """
    const size_t* shared_by_warps

cdef enum:
    WARP = 32
    MAX_WARPS = 32

cdef dict _SORTS = {"untyped": UNTYPED, "integer": INTEGER, "float": FLOAT, "record": RECORD}


cdef enum Question:
    NAME
    PARAMETER
    GET_ATTRIBUTE
    SET_ATTRIBUTE
    SET_CACHE
    ACTIVE_BLOCKS
    BLOCK_SIZE
    AVAILABLE_SHARED
    ACTIVE_CLUSTERS
    CLUSTER_SIZE


cdef struct Answer:
    int number
    int second
    size_t size
    const char* text


cdef size_t _shared_for_block(int threads) noexcept nogil:
    return shared_by_warps[(min(max(threads, 1), MAX_THREADS) - 1) // WARP]


cdef CUresult _put_to_driver(CUfunction function, Question question, int a, int b,
                             const void* more, Answer* answer) noexcept nogil:
    global shared_by_warps
    cdef size_t offset
    if question == NAME:
        return cu.cuFuncGetName(&answer.text, function)
    if question == PARAMETER:
        return cu.cuFuncGetParamInfo(function, a, &offset, &answer.size)
    if question == GET_ATTRIBUTE:
        return cu.cuFuncGetAttribute(&answer.number, <CUfunction_attribute>a, function)
    if question == SET_ATTRIBUTE:
        return cu.cuFuncSetAttribute(function, <CUfunction_attribute>a, b)
    if question == SET_CACHE:
        return cu.cuFuncSetCacheConfig(function, <CUfunc_cache>a)
    if question == ACTIVE_BLOCKS:
        return cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(&answer.number, function, a, b)
    if question == AVAILABLE_SHARED:
        return cu.cuOccupancyAvailableDynamicSMemPerBlock(&answer.size, function, a, b)
    if question == ACTIVE_CLUSTERS:
        return cu.cuOccupancyMaxActiveClusters(&answer.number, function, <CUlaunchConfig*>more)
    if question == CLUSTER_SIZE:
        return cu.cuOccupancyMaxPotentialClusterSize(&answer.number, function,
                                                     <CUlaunchConfig*>more)
    shared_by_warps = <const size_t*>more
    return cu.cuOccupancyMaxPotentialBlockSize(
        &answer.number, &answer.second, function,
        <CUoccupancyB2DSize>NULL if more == NULL else _shared_for_block, a, b)


cdef CUresult _try(Function function, Question question, int a, int b, const void* more,
                   Answer* answer) except *:
    cdef Code code = function.code()
    cdef ContextGuard entered
    cdef CUresult status
    with nogil:  # any of these may load the kernel
        entered = enter_relaxed(code.device.context)
        status = entered.status or _put_to_driver(function._handle, question, a, b, more, answer)
    return status


cdef Answer _ask(Function function, str action, Question question, int a, int b,
                 const void* more=NULL) except *:
    cdef Answer answer
    cdef CUresult status = _try(function, question, a, b, more, &answer)
    if status != CUDA_SUCCESS:
        fail(status, f"{action} of {function._name}".encode())
    return answer


cdef Function new_function(CUfunction handle, Code code, str name, str symbol, tuple declared):
    """`declared` has the parameters as PTX declares them, or is None. So may the names be."""
    cdef Function function = Function.__new__(Function)
    cdef Answer answer
    cdef CUresult status
    cdef list sizes = []
    function._handle = handle
    function._code = code
    if name is None:
        status = _try(function, NAME, 0, 0, NULL, &answer)
        if status != CUDA_ERROR_NOT_SUPPORTED:  # before CUDA 12.3
            check(status, "reading a kernel's name")
            name = symbol = answer.text.decode("ascii", "replace")
    function._name = name or f"the kernel {<uintptr_t>handle:#x}"

    while (status := _try(function, PARAMETER, len(sizes), 0, NULL, &answer)) == CUDA_SUCCESS:
        sizes.append(answer.size)
    if status == CUDA_ERROR_NOT_SUPPORTED:  # before CUDA 12.4
        if declared is None:
            return function
        sizes = [size for size, _ in declared]
    elif status != CUDA_ERROR_INVALID_VALUE:  # which is how the list ends
        fail(status, "reading a kernel's parameters")
    if 0 in sizes:  # which stands for an unknown size
        return function
    if declared is None or sizes != [size for size, _ in declared]:
        declared = tuple(zip(sizes, parameter_kinds(symbol or "", len(sizes))))
    for size, kind in declared:
        function._signature.parameters.push_back(Parameter(size, <Sort><int>_SORTS[kind]))
    function._signature.known = True
    return function


cdef inline CUresult _launch(
    CUfunction function, CUlaunchConfig config, CUstream stream, void** values
) noexcept nogil:
    if config.numAttrs:
        config.hStream = stream
        return cu.cuLaunchKernelEx(&config, function, values, NULL)
    return cu.cuLaunchKernel(function, config.gridDimX, config.gridDimY, config.gridDimZ,
                             config.blockDimX, config.blockDimY, config.blockDimZ,
                             config.sharedMemBytes, stream, values, NULL)


cdef inline CUresult _queue(
    Function function, Code code, LaunchConfig config, Arguments* packed, Stream stream
) except *:
    cdef Operation op
    cdef CUresult status
    cdef Buffer buf, root
    cdef int index
    cdef bint travels = False
    begin(&op, stream, 0)
    op.operands = packed.operands
    try:
        for index in range(packed.operand_count):
            buf = <Buffer>packed.operands[index].buffer
            root = root_of(buf)
            use(&op, buf, not buf._readonly, first_contents=False)
            # A large buffer's first use away from its own stream, to which it is likely to return.
            travels |= (not root._tracked and root._allocation.timeline != op.timeline
                        and buf._nbytes >= LONG)
        with nogil:
            status = before_running(code, &op)
            status = status or _launch(function._handle, config.raw, op.handle, packed.pointers)
            if travels:
                op.nbytes = LONG
            after_queueing(&op)
        note_run(code, op.done)
    finally:
        end(&op)
    return status


cdef int _explain_failure(Function function, LaunchConfig config, CUresult status) except -1:
    cdef Answer most
    cdef int threads = block_threads(config.block)
    why = ""
    if (_try(function, GET_ATTRIBUTE, FunctionAttribute.MAX_THREADS_PER_BLOCK, 0, NULL, &most)
            == CUDA_SUCCESS and threads > most.number):
        why = f" (it allows {most.number} threads in a block)"
    elif (_try(function, GET_ATTRIBUTE, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, 0, NULL,
               &most) == CUDA_SUCCESS and config.shared_mem > most.number):
        why = (f" (it allows {most.number} bytes of shared_mem; for more, call "
               "set_attribute('max_dynamic_shared_size_bytes', n))")
    return fail(status, f"launching {function._name} with {config!r}{why}".encode())


cdef int _small(object value, str name, int least) except? -1:
    value = parse_integer(value, name)
    if not least <= value <= 0x7FFFFFFF:
        raise ValueError(f"{name} must be from {least} to 2**31 - 1, not {value}")
    return value


cdef class Function:
    """A kernel, from `Module.function` or `borrow`. It keeps its module loaded."""

    def __init__(self, *args, **kwargs):
        raise TypeError("a Function comes from Module.function or Function.borrow")

    @classmethod
    def borrow(cls, handle, owner=None, *, device=None):
        """Wrap a CUfunction that someone else loaded on `device`.

        `owner` is kept alive until this object is gone and its launches have finished.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef void* address = parse_borrowed(handle, "CUfunction")
        code = new_code(address, BORROWED_CODE, resolve_device(device), owner)
        return new_function(<CUfunction>address, code, None, None, None)

    cdef Code code(self):
        if self._code is None:
            raise ValueError("this Function is closed")
        return self._code

    @property
    def handle(self):
        """The CUfunction, as an integer."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        return <uintptr_t>self._handle

    @property
    def name(self):
        """The name that the kernel was asked for by; for a borrowed one, its symbol."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        return self._name

    @property
    def device(self):
        """The Device that the kernel is loaded on."""
        cdef RuntimeLock _runtime = lock_runtime()
        return self.code().device.wrap()

    @property
    def parameter_sizes(self):
        """The bytes in each parameter, or None if neither the driver nor PTX tells."""
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        if not self._signature.known:
            return None
        return tuple([parameter.size for parameter in self._signature.parameters])

    def launch(self, config, *args, stream=None):
        """Queue the kernel on `stream`, else on the own stream of the first buffer among `args`.

        Buffers and GPU arrays are passed by address, and count as written unless they are
        read-only. None is a null pointer. Numbers, NumPy scalars and ctypes values go by value.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef Code code = self.code()
        cdef Arguments packed
        cdef CUresult status
        if not isinstance(config, LaunchConfig):
            raise TypeError(f"config must be a LaunchConfig, not {type(config).__name__}")
        cdef Stream chosen = choose_launch_stream(code, args, stream)
        packed.heap = NULL
        try:
            _imported = pack(&packed, &self._signature, self._name, args, chosen)
            status = _queue(self, code, <LaunchConfig>config, &packed, chosen)
        finally:
            if packed.heap != NULL:
                PyMem_Free(packed.heap)
        if status != CUDA_SUCCESS:
            _explain_failure(self, config, status)

    def attribute(self, attribute):
        """Return an attribute, named by FunctionAttribute, its lower-case name, or cuda-python."""
        cdef RuntimeLock _runtime = lock_runtime()
        which = parse_enum(FunctionAttribute, attribute)
        return _ask(self, f"reading {which.name.lower()}", GET_ATTRIBUTE, which, 0).number

    def set_attribute(self, attribute, value):
        """Change one of the attributes that the driver lets change."""
        cdef RuntimeLock _runtime = lock_runtime()
        which = parse_enum(FunctionAttribute, attribute)
        _ask(self, f"setting {which.name.lower()}", SET_ATTRIBUTE, which,
             _small(value, "value", -1))

    def set_cache_config(self, config):
        """Say how the kernel would like the L1 cache and shared memory split: a CacheConfig."""
        cdef RuntimeLock _runtime = lock_runtime()
        _ask(self, "setting the cache configuration", SET_CACHE, parse_enum(CacheConfig, config), 0)

    def max_active_blocks(self, block, shared_mem=0):
        """Return how many such blocks one multiprocessor can run at once."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask(self, "counting the active blocks", ACTIVE_BLOCKS, block_threads(block),
                    shared_bytes(shared_mem)).number

    def max_potential_block_size(self, shared_mem=0, limit=0):
        """Return (grid, block): the best block size, and the fewest blocks that fill the device.

        `shared_mem` is bytes, or a function from a block size to bytes. `limit` caps the block.
        """
        cdef RuntimeLock _runtime = lock_runtime()
        cdef size_t[MAX_WARPS] table
        cdef size_t* varying = NULL
        cdef int most = min(_small(limit, "limit", 0) or MAX_THREADS, MAX_THREADS)
        cdef int fixed = 0, warps
        if callable(shared_mem):
            # Asked beforehand for each size that the driver tries, so no Python runs inside it.
            most = min(most, self.attribute(FunctionAttribute.MAX_THREADS_PER_BLOCK))
            for warps in range(MAX_WARPS):
                table[warps] = 0 if warps * WARP >= most else shared_bytes(
                    shared_mem(min((warps + 1) * WARP, most)))
            varying = table
        else:
            fixed = shared_bytes(shared_mem)
        cdef Answer best = _ask(self, "finding the block size", BLOCK_SIZE, fixed, most, varying)
        return best.number, best.second

    def available_dynamic_smem(self, blocks, block):
        """Return the most `shared_mem` with which `blocks` blocks still share a multiprocessor."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask(self, "finding the available shared memory", AVAILABLE_SHARED,
                    _small(blocks, "blocks", 1), block_threads(block)).size

    def max_active_clusters(self, LaunchConfig config not None):
        """Return how many of the clusters in `config` the device can run at once."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask(self, "counting the active clusters", ACTIVE_CLUSTERS, 0, 0, &config.raw).number

    def max_potential_cluster_size(self, LaunchConfig config not None):
        """Return the most blocks that a cluster can have with `config`, whose own is ignored."""
        cdef RuntimeLock _runtime = lock_runtime()
        return _ask(self, "finding the cluster size", CLUSTER_SIZE, 0, 0, &config.raw).number

    def close(self):
        """Let go of the kernel and its module. Queued launches and graphs still run."""
        cdef RuntimeLock _runtime = lock_runtime()
        self._code = None

    def __enter__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        self.code()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __reduce__(self):
        raise TypeError("a Function cannot be pickled: it belongs to this process")

    def __repr__(self):
        cdef RuntimeLock _runtime = lock_runtime()
        if self._code is None:
            return "<Function closed>"
        return f"<Function {self._name} on device {self._code.device.context.ordinal}>"
