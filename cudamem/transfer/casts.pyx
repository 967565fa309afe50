"""Converting between floating-point types on the host, with PyTorch's results.

As there, every conversion goes by way of float32, rounds to nearest even, and does not saturate.
The arithmetic is on integers, since a program may have told the processor to flush subnormals.
"""

from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memcpy


cdef extern from "cudamem/half_floats.hpp" namespace "cudamem" nogil:
    size_t narrow_floats(char* target, const char* source, size_t count, bint bfloat)
    size_t widen_floats(char* target, const char* source, size_t count, bint bfloat)

cdef enum:
    BLOCK = 512  # items
    MANTISSA = 23  # these describe float32
    BIAS = 127
    MANTISSA_MASK = 0x7FFFFF
    MAGNITUDE_MASK = 0x7FFFFFFF
    INFINITE = 0x7F800000
    QUIET_NAN = 0x7FC00000

cdef dict _TYPES = {
    "float64": (FLOAT64, 8, 0, 0, 0),
    "float32": (FLOAT32, 4, 0, 0, 0),
    "bfloat16": (BFLOAT16, 2, 0, 0, 0),
    "float16": (FLOAT16, 2, 10, 15, 0x7BFF),
    "float8_e5m2": (FP8, 1, 2, 15, 0x7B),
    "float8_e4m3fn": (FP8_FN, 1, 3, 7, 0x7E),
    "float8_e4m3fnuz": (FP8_FNUZ, 1, 3, 8, 0x7F),
    "float8_e5m2fnuz": (FP8_FNUZ, 1, 2, 16, 0x7F),
    "float8_e8m0fnu": (FP8_EXPONENT, 1, 0, 0, 0),
}
FLOAT_NAMES = frozenset(_TYPES)


cdef int find_float_type(FloatType* found, str name) except -1:
    if name not in _TYPES:
        raise TypeError(f"{name} cannot be cast; only {', '.join(_TYPES)} can")
    found.family, found.size, found.mantissa, found.bias, found.largest = _TYPES[name]
    return 0


cdef inline uint32_t _shift_to_even(uint32_t bits, uint32_t shift) noexcept nogil:
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift


cdef inline uint32_t _narrow(FloatType* to, uint32_t bits) noexcept nogil:
    """Round the bits of a float32 to those of a type of one or two bytes."""
    cdef uint32_t magnitude = bits & MAGNITUDE_MASK, exponent = magnitude >> MANTISSA
    cdef uint32_t sign_bit = 1u << (8 * to.size - 1), sign = sign_bit if bits >> 31 else 0
    cdef uint32_t shift = MANTISSA - to.mantissa, least_normal = BIAS + 1 - to.bias, rounded
    if to.family == BFLOAT16:
        return QUIET_NAN >> 16 if magnitude > INFINITE else _shift_to_even(bits, 16)
    if to.family == FP8_EXPONENT:  # a tie goes by the implied bit, which subnormals lack
        return min((magnitude + (1u << (MANTISSA - 1)) - (exponent == 0)) >> MANTISSA, 0xFFu)
    if exponent >= least_normal:
        rounded = _shift_to_even(magnitude - ((least_normal - 1) << MANTISSA), shift)
    else:
        rounded = _shift_to_even(magnitude & MANTISSA_MASK | 1u << MANTISSA,
                                 min(shift + least_normal - exponent, 31u))
    if to.family == FP8_FNUZ:
        return sign_bit if rounded > to.largest else rounded | (sign if rounded else 0)
    if magnitude <= INFINITE:
        return sign | min(rounded, to.largest + 1)
    if to.family == FLOAT16:
        return sign | (magnitude | QUIET_NAN) >> shift & (sign_bit - 1)
    return sign | (sign_bit - 1)


cdef inline uint32_t _widen(FloatType* origin, uint32_t bits) noexcept nogil:
    """The reverse of `_narrow`, which is exact."""
    cdef uint32_t sign_bit = 1u << (8 * origin.size - 1), sign = 1u << 31 if bits & sign_bit else 0
    cdef uint32_t magnitude = bits & (sign_bit - 1), rebias = BIAS - origin.bias
    cdef uint32_t moved = magnitude << (MANTISSA - origin.mantissa)
    if origin.family == BFLOAT16:
        return bits << 16
    if origin.family == FP8_EXPONENT:
        return INFINITE + 1 if bits == 0xFF else max(bits << MANTISSA, 1u << (MANTISSA - 1))
    if magnitude == 0:
        return INFINITE + 1 if sign and origin.family == FP8_FNUZ else sign
    if magnitude > origin.largest:
        return sign | (QUIET_NAN | moved if moved & MANTISSA_MASK else <uint32_t>INFINITE)
    while moved <= MANTISSA_MASK:  # a subnormal, which float32 holds as a normal number
        moved <<= 1
        rebias -= 1
    return sign | (moved + (rebias << MANTISSA))


cdef void _to_float32(
    char* target, FloatType origin, const char* source, uint64_t count
) noexcept nogil:
    cdef uint64_t item, start
    cdef uint32_t bits
    cdef uint16_t half
    cdef double wide
    cdef float single
    if origin.size == 8:
        for item in range(count):
            memcpy(&wide, source + 8 * item, 8)
            single = <float>wide
            memcpy(target + 4 * item, &single, 4)
    elif origin.size == 2:
        start = widen_floats(target, source, count, origin.family == BFLOAT16)
        for item in range(start, count):
            memcpy(&half, source + 2 * item, 2)
            bits = _widen(&origin, half)
            memcpy(target + 4 * item, &bits, 4)
    else:
        for item in range(count):
            bits = _widen(&origin, <uint8_t>source[item])
            memcpy(target + 4 * item, &bits, 4)


cdef void _from_float32(
    FloatType to, char* target, const char* source, uint64_t count
) noexcept nogil:
    cdef uint64_t item, start
    cdef uint32_t bits
    cdef uint16_t half
    cdef double wide
    cdef float single
    if to.size == 8:
        for item in range(count):
            memcpy(&single, source + 4 * item, 4)
            wide = single
            memcpy(target + 8 * item, &wide, 8)
    elif to.size == 2:
        start = narrow_floats(target, source, count, to.family == BFLOAT16)
        for item in range(start, count):
            memcpy(&bits, source + 4 * item, 4)
            half = <uint16_t>_narrow(&to, bits)
            memcpy(target + 2 * item, &half, 2)
    else:
        for item in range(count):
            memcpy(&bits, source + 4 * item, 4)
            target[item] = <char>_narrow(&to, bits)


cdef void cast_floats(
    FloatType* to, char* target, FloatType* origin, const char* source, uint64_t count
) noexcept nogil:
    """Convert `count` items between two different types. Neither side need be aligned."""
    cdef char[4 * BLOCK] singles
    cdef uint64_t done = 0, step
    if origin.family == FLOAT32:
        _from_float32(to[0], target, source, count)
    elif to.family == FLOAT32:
        _to_float32(target, origin[0], source, count)
    else:
        while done < count:
            step = min(count - done, <uint64_t>BLOCK)
            _to_float32(singles, origin[0], source + done * origin.size, step)
            _from_float32(to[0], target + done * to.size, singles, step)
            done += step
