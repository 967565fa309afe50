"""Packing a strided GPU array into contiguous bytes, and the reverse, with the driver's copies.

A 2-D copy covers one axis besides a contiguous run, and a 3-D copy sometimes a second. The other
axes take a call for each index. A pitch cannot be zero or negative, so a broadcast or reversed
vector would take a call for each item. `_double` and `_mirror` avoid that.
"""

from libc.math cimport sqrt
from libc.string cimport memset

from cudamem.driver.copying cimport copy_across
from cudamem.driver.cuda cimport (
    CU_DEVICE_ATTRIBUTE_MAX_PITCH,
    CU_MEMORYTYPE_UNIFIED,
    CUDA_MEMCPY2D,
    CUDA_MEMCPY3D,
    CUDA_SUCCESS,
)
from cudamem.driver.loader cimport cu
from cudamem.transfer.strided cimport MAX_DIMS, Axis, describe

cdef enum:
    # The driver states no limit on height or depth. This many fit any grid, and dwarf a call.
    MAX_ROWS = 65535
    SHORT_AXIS = 8  # reversing no more than this is not worth a pass of its own
    # Rough equivalents of one driver call, for comparing plans.
    PLANES_PER_CALL = 4
    ROWS_PER_CALL = 1024
    BYTES_PER_CALL = 1 << 20
    CALLS_PER_SCRATCH = 32


cdef struct Dim:
    int64_t length
    int64_t target_stride
    int64_t source_stride


cdef struct Box:  # a copy of `width` contiguous bytes at each index of `dims`
    uint64_t target
    uint64_t source
    int64_t width
    int ndim
    Dim dims[MAX_DIMS]  # innermost first


cdef struct Tile:  # the part of a box that the driver walks by itself
    int64_t width
    int64_t column  # bytes of a row in one call; less than `width` where rows overlap
    Dim rows
    Dim planes


cdef struct Pass:
    PitchedPlan* plan
    CUstream stream
    bint estimating  # add to `cost` and queue nothing
    double cost
    CUresult status  # once it is an error, nothing more is queued


cdef inline void _start(Box* box, uint64_t target, uint64_t source, int64_t width) noexcept nogil:
    box.target, box.source, box.width, box.ndim = target, source, width, 0


cdef void _add(Box* box, int64_t length, int64_t target, int64_t source) noexcept nogil:
    """Add an outer dimension with these strides, merging it if it follows on at both ends."""
    cdef Dim* inner = &box.dims[box.ndim - 1] if box.ndim else NULL
    if length == 1:
        return
    if inner == NULL and target == source == box.width:
        box.width *= length
    elif (inner != NULL and target == inner.target_stride * inner.length
          and source == inner.source_stride * inner.length):
        inner.length *= length
    else:
        box.dims[box.ndim] = Dim(length, target, source)
        box.ndim += 1


cdef Dim _take(Box* box, int index) noexcept nogil:
    """Remove a dimension and return it. An index of -1 stands for one of length 1."""
    if index < 0:
        return Dim(1, 0, 0)
    cdef Dim taken = box.dims[index]
    cdef int later
    box.ndim -= 1
    for later in range(index, box.ndim):
        box.dims[later] = box.dims[later + 1]
    return taken


cdef inline int64_t _pieces(int64_t length, int64_t piece) noexcept nogil:
    return (length + piece - 1) // piece


cdef inline bint _can_be_pitch(Dim dim, int64_t limit) noexcept nogil:
    return 0 < dim.target_stride <= limit and 0 < dim.source_stride <= limit


cdef inline int64_t _column(int64_t width, Dim rows) noexcept nogil:
    """A row may be no wider than its pitch, which it is in sliding windows."""
    return width if rows.length == 1 else min(width, rows.target_stride, rows.source_stride)


cdef inline bint _holds_rows(int64_t stride, int64_t pitch, int64_t rows) noexcept nogil:
    """The driver takes the distance between planes as a number of rows."""
    return stride % pitch == 0 and stride // pitch >= rows


cdef int _best_planes(Box* box, Dim rows, int64_t max_pitch) noexcept nogil:
    """The longest dimension that a 3-D copy can add to `rows`, or -1."""
    cdef int index, best = -1
    cdef Dim dim
    for index in range(box.ndim if rows.length > 1 else 0):
        dim = box.dims[index]
        if (_can_be_pitch(dim, max_pitch) and (best < 0 or dim.length > box.dims[best].length)
                and _holds_rows(dim.target_stride, rows.target_stride, rows.length)
                and _holds_rows(dim.source_stride, rows.source_stride, rows.length)):
            best = index
    return best


cdef inline double _plane_cost(int64_t depth) noexcept nogil:
    """In driver calls. Planes share a call, but are not free: the driver may take them in turn."""
    return 1.0 / min(depth, <int64_t>PLANES_PER_CALL)


cdef int _best_rows(Box* box, int64_t max_pitch) noexcept nogil:
    """The dimension that leaves the fewest calls, or -1 if none saves any."""
    cdef int index, planes, best = -1
    cdef double saving, most = 1
    cdef Dim dim
    for index in range(box.ndim):
        dim = box.dims[index]
        if not _can_be_pitch(dim, max_pitch):
            continue
        planes = _best_planes(box, dim, max_pitch)
        saving = <double>dim.length / _pieces(dim.length, MAX_ROWS)
        saving /= _pieces(box.width, _column(box.width, dim))
        saving /= _plane_cost(1 if planes < 0 else box.dims[planes].length)
        if saving > most:
            best, most = index, saving
    return best


cdef CUresult _call_driver(
    Tile* tile, uint64_t target, uint64_t source, size_t width, size_t height, size_t depth,
    CUstream stream,
) noexcept nogil:
    cdef CUDA_MEMCPY2D flat
    cdef CUDA_MEMCPY3D deep
    if height == depth == 1:
        return copy_across(target, source, width, stream)
    # Unified addresses, since either end may be managed or mapped host memory.
    if depth == 1:
        memset(&flat, 0, sizeof(flat))
        flat.dstMemoryType = flat.srcMemoryType = CU_MEMORYTYPE_UNIFIED
        flat.dstDevice, flat.dstPitch = target, tile.rows.target_stride
        flat.srcDevice, flat.srcPitch = source, tile.rows.source_stride
        flat.WidthInBytes, flat.Height = width, height
        return cu.cuMemcpy2DAsync(&flat, stream)
    memset(&deep, 0, sizeof(deep))
    deep.dstMemoryType = deep.srcMemoryType = CU_MEMORYTYPE_UNIFIED
    deep.dstDevice, deep.dstPitch = target, tile.rows.target_stride
    deep.srcDevice, deep.srcPitch = source, tile.rows.source_stride
    deep.dstHeight = tile.planes.target_stride // tile.rows.target_stride
    deep.srcHeight = tile.planes.source_stride // tile.rows.source_stride
    deep.WidthInBytes, deep.Height, deep.Depth = width, height, depth
    return cu.cuMemcpy3DAsync(&deep, stream)


cdef void _queue_tile(Pass* run, Tile* tile, uint64_t target, uint64_t source) noexcept nogil:
    cdef int64_t x, y, z = 0
    while z < tile.planes.length:
        y = 0
        while y < tile.rows.length:
            x = 0
            while x < tile.width:
                run.status = _call_driver(
                    tile,
                    target + z * tile.planes.target_stride + y * tile.rows.target_stride + x,
                    source + z * tile.planes.source_stride + y * tile.rows.source_stride + x,
                    min(tile.width - x, tile.column),
                    min(tile.rows.length - y, <int64_t>MAX_ROWS),
                    min(tile.planes.length - z, <int64_t>MAX_ROWS), run.stream)
                if run.status != CUDA_SUCCESS:
                    return
                x += tile.column
            y += MAX_ROWS
        z += MAX_ROWS


cdef void _queue_tiles(
    Pass* run, Tile* tile, Dim* dims, int ndim, uint64_t target, uint64_t source
) noexcept nogil:
    cdef int64_t index
    if ndim == 0:
        _queue_tile(run, tile, target, source)
        return
    cdef Dim outer = dims[ndim - 1]
    for index in range(outer.length):
        _queue_tiles(run, tile, dims, ndim - 1, target + index * outer.target_stride,
                     source + index * outer.source_stride)
        if run.status != CUDA_SUCCESS:
            return


cdef double _cost(Box* box, Tile* tile) noexcept nogil:
    """In driver calls."""
    cdef double planes = tile.planes.length, columns = _pieces(tile.width, tile.column)
    cdef double rows = tile.rows.length
    cdef int index
    for index in range(box.ndim):
        planes *= box.dims[index].length
    return planes * (columns * _pieces(tile.rows.length, MAX_ROWS) * _plane_cost(tile.planes.length)
                     + columns * rows / <double>ROWS_PER_CALL
                     + tile.width * rows / <double>BYTES_PER_CALL)


cdef void _copy(Pass* run, Box* box) noexcept nogil:
    """Queue a box or estimate it. This uses up its dimensions."""
    cdef Tile tile
    tile.rows = _take(box, _best_rows(box, run.plan.max_pitch))
    tile.planes = _take(box, _best_planes(box, tile.rows, run.plan.max_pitch))
    tile.width, tile.column = box.width, _column(box.width, tile.rows)
    if run.estimating:
        run.cost += _cost(box, &tile)
    elif run.status == CUDA_SUCCESS:
        _queue_tiles(run, &tile, box.dims, box.ndim, box.target, box.source)


cdef inline bint _is_doubled(PitchedPlan* plan, Axis axis) noexcept nogil:
    return plan.doubles and axis.stride == 0


cdef inline bint _is_mirrored(PitchedPlan* plan, Axis axis) noexcept nogil:
    return plan.mirrors and axis.stride < 0 and axis.length > SHORT_AXIS


cdef void _transfer(Pass* run, uint64_t packed) noexcept nogil:
    """The one copy that touches the strided array."""
    cdef PitchedPlan* plan = run.plan
    cdef uint64_t strided = <uint64_t>plan.layout.base
    cdef int64_t length, stride, step = plan.layout.run
    cdef Box box
    _start(&box, packed, packed, step)
    for axis in plan.layout.axes:
        length, stride = 1 if _is_doubled(plan, axis) else axis.length, axis.stride
        if _is_mirrored(plan, axis):
            strided += (length - 1) * stride
            stride = -stride
        _add(&box, length, step if plan.packing else stride, stride if plan.packing else step)
        step *= axis.length
    if plan.packing:
        box.source = strided
    else:
        box.target = strided
    _copy(run, &box)


cdef void _double(Pass* run, uint64_t packed, size_t which, int64_t step) noexcept nogil:
    """Repeat the first entry along an axis, whose entries are `step` bytes each, by doubling."""
    cdef Layout* layout = run.plan.layout
    cdef int64_t count, stride, filled = 1, length = layout.axes[which].length
    cdef size_t outer
    cdef Box box
    while filled < length:
        count, stride = min(filled, length - filled), length * step
        _start(&box, packed + filled * step, packed, count * step)
        for outer in range(which + 1, layout.axes.size()):
            if not _is_doubled(run.plan, layout.axes[outer]):  # those have one entry so far
                _add(&box, layout.axes[outer].length, stride, stride)
            stride *= layout.axes[outer].length
        _copy(run, &box)
        filled += count


cdef void _reverse(
    Pass* run, uint64_t target, uint64_t source, int64_t step, int64_t length, int64_t groups,
    int64_t line,
) noexcept nogil:
    """Copy `groups` of `length` entries of `step` bytes, each group reversed, in every `line`."""
    cdef Box box
    if length == 0:
        return
    _start(&box, target, source + (length - 1) * step, step)
    _add(&box, length, step, -step)
    _add(&box, groups, length * step, length * step)
    _add(&box, run.plan.layout.nbytes // line, line, line)
    _copy(run, &box)


cdef void _mirror(
    Pass* run, uint64_t packed, uint64_t scratch, int64_t length, int64_t step
) noexcept nogil:
    """Reverse an axis in place: the order of its blocks on the way out, and each on the way back.

    With blocks of the square root of its length, each way takes that many calls.
    """
    cdef int64_t block = <int64_t>sqrt(length), line = length * step
    cdef int64_t blocks = length // block, rest = length % block
    _reverse(run, scratch + rest * step, packed, block * step, blocks, 1, line)
    _reverse(run, scratch, packed + line - rest * step, rest * step, rest > 0, 1, line)
    _reverse(run, packed + rest * step, scratch + rest * step, step, block, blocks, line)
    _reverse(run, packed, scratch, step, rest, 1, line)


cdef void _perform(Pass* run, uint64_t packed, uint64_t scratch) noexcept nogil:
    cdef PitchedPlan* plan = run.plan
    cdef int64_t step = plan.layout.run
    cdef size_t which
    if plan.packing:
        _transfer(run, packed)
    for which in range(plan.layout.axes.size()):
        if _is_doubled(plan, plan.layout.axes[which]):
            _double(run, packed, which, step)
        step *= plan.layout.axes[which].length
    step = plan.layout.run
    for axis in plan.layout.axes:
        if _is_mirrored(plan, axis):
            _mirror(run, packed, scratch, axis.length, step)
        step *= axis.length
    if not plan.packing:
        _transfer(run, packed)


cdef CUresult plan_pitched(
    PitchedPlan* plan, Layout* layout, bint packing, CUdevice device
) noexcept nogil:
    """Choose the cheapest way to copy an array that is not empty."""
    cdef int max_pitch = 0, way
    cdef CUresult status = cu.cuDeviceGetAttribute(&max_pitch, CU_DEVICE_ATTRIBUTE_MAX_PITCH,
                                                   device)
    cdef PitchedPlan tried
    cdef Pass run
    cdef double least = 0
    for way in range(4):
        tried = PitchedPlan(layout, packing, max_pitch, packing and way & 1, way >> 1)
        run = Pass(&tried, NULL, True, <int>CALLS_PER_SCRATCH * tried.mirrors, CUDA_SUCCESS)
        _perform(&run, 0, 0)
        if way == 0 or run.cost < least:
            plan[0], least = tried, run.cost
    return status


cdef CUresult queue_pitched(
    PitchedPlan* plan, uint64_t packed, uint64_t scratch, CUstream stream
) noexcept nogil:
    """A plan that `mirrors` needs `scratch` of the packed size, and always writes to `packed`."""
    cdef Pass run = Pass(plan, stream, False, 0, CUDA_SUCCESS)
    _perform(&run, packed, scratch)
    return run.status


cdef void _first_box(Layout* layout, uint64_t offset, uint64_t nbytes, Layout* box) noexcept nogil:
    """Describe the largest part of a range that begins where it does, and is an array itself."""
    cdef Py_ssize_t[MAX_DIMS] shape, strides
    cdef uint64_t skip = offset % layout.run, rest = offset // layout.run, index
    cdef uint64_t run = min(layout.run - skip, nbytes), covered = run
    cdef char* base = layout.base + skip
    cdef bint whole = run == layout.run  # so far, every axis
    cdef int outermost = MAX_DIMS
    for axis in layout.axes:
        index, rest = rest % axis.length, rest // axis.length
        base += <Py_ssize_t>index * axis.stride
        if whole:
            outermost -= 1
            shape[outermost] = min(axis.length - index, nbytes // covered)
            strides[outermost] = axis.stride
            covered *= shape[outermost]
            whole = <uint64_t>shape[outermost] == axis.length
    box.axes.clear()
    describe(box, base, run, MAX_DIMS - outermost, shape + outermost, strides + outermost)


cdef CUresult queue_packed_range(
    Layout* layout, uint64_t offset, uint64_t nbytes, uint64_t packed, CUdevice device,
    CUstream stream,
) noexcept nogil:
    """Pack any range of an array's bytes. `packed` has room for twice as many."""
    cdef Layout box
    cdef PitchedPlan plan
    cdef uint64_t done = 0
    cdef CUresult status = CUDA_SUCCESS
    while done < nbytes and status == CUDA_SUCCESS:
        _first_box(layout, offset + done, nbytes - done, &box)
        if box.axes.empty():
            status = copy_across(packed + done, <uint64_t>box.base, box.nbytes, stream)
        else:
            status = (plan_pitched(&plan, &box, True, device)
                      or queue_pitched(&plan, packed + done, packed + nbytes, stream))
        done += box.nbytes
    return status
