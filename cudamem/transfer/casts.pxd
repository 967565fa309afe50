from libc.stdint cimport uint32_t, uint64_t


cdef enum Family:
    FLOAT64
    FLOAT32
    BFLOAT16
    FLOAT16
    FP8  # with infinities
    FP8_FN  # finite: no infinities, and one NaN of each sign
    FP8_FNUZ  # finite, with an unsigned zero: the only NaN is where minus zero would be
    FP8_EXPONENT  # no sign and no mantissa


cdef struct FloatType:
    Family family
    uint64_t size
    uint32_t mantissa  # bits
    uint32_t bias
    uint32_t largest  # the bits of the largest finite value


cdef int find_float_type(FloatType*, str name) except -1
cdef void cast_floats(
    FloatType* to, char* target, FloatType* origin, const char* source, uint64_t count
) noexcept nogil
