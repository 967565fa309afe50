// Vector conversions between float32 and the 16-bit floats, rounding to nearest even. Each converts
// as many of `count` items as it can and returns that number: none, on a processor without AVX2.
#pragma once

#include <cstddef>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace cudamem {

#ifdef __x86_64__
// Every processor with AVX2 has F16C.
#define CUDAMEM_AVX2 __attribute__((target("avx2,f16c")))

namespace avx2 {

CUDAMEM_AVX2 inline __m256i load_wide(const char* source, std::size_t item) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + 4 * item));
}

CUDAMEM_AVX2 inline __m128i load_narrow(const char* source, std::size_t item) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + 2 * item));
}

// Gives each bfloat16 in the low half of its lane.
CUDAMEM_AVX2 inline __m256i round_to_bfloat16(__m256i bits) {
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i sum = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff));
  const __m256i is_nan = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(0x7f800000));
  return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7fc0), is_nan);
}

CUDAMEM_AVX2 inline void to_bfloat16(char* target, const char* source, std::size_t count) {
  for (std::size_t item = 0; item < count; item += 16) {
    const __m256i interleaved = _mm256_packus_epi32(round_to_bfloat16(load_wide(source, item)),
                                                    round_to_bfloat16(load_wide(source, item + 8)));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + 2 * item),
                        _mm256_permute4x64_epi64(interleaved, 0xd8));
  }
}

CUDAMEM_AVX2 inline void from_bfloat16(char* target, const char* source, std::size_t count) {
  for (std::size_t item = 0; item < count; item += 8)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + 4 * item),
                        _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_narrow(source, item)), 16));
}

CUDAMEM_AVX2 inline void to_float16(char* target, const char* source, std::size_t count) {
  for (std::size_t item = 0; item < count; item += 8)
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(target + 2 * item),
        _mm256_cvtps_ph(_mm256_castsi256_ps(load_wide(source, item)), _MM_FROUND_TO_NEAREST_INT));
}

CUDAMEM_AVX2 inline void from_float16(char* target, const char* source, std::size_t count) {
  for (std::size_t item = 0; item < count; item += 8)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + 4 * item),
                        _mm256_castps_si256(_mm256_cvtph_ps(load_narrow(source, item))));
}

}  // namespace avx2

#undef CUDAMEM_AVX2

inline std::size_t vector_share(std::size_t count) {
  return __builtin_cpu_supports("avx2") ? count / 16 * 16 : 0;
}

inline std::size_t narrow_floats(char* target, const char* source, std::size_t count, bool bfloat) {
  count = vector_share(count);
  if (count) (bfloat ? avx2::to_bfloat16 : avx2::to_float16)(target, source, count);
  return count;
}

inline std::size_t widen_floats(char* target, const char* source, std::size_t count, bool bfloat) {
  count = vector_share(count);
  if (count) (bfloat ? avx2::from_bfloat16 : avx2::from_float16)(target, source, count);
  return count;
}
#else
inline std::size_t narrow_floats(char*, const char*, std::size_t, bool) { return 0; }
inline std::size_t widen_floats(char*, const char*, std::size_t, bool) { return 0; }
#endif

}  // namespace cudamem
