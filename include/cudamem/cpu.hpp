// The few processor instructions that the copy engine wants, with portable stand-ins.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace cudamem {

// A memcpy whose result goes to memory rather than to this core's cache.
inline void copy_past_cache(char* target, const char* source, std::size_t size) {
#ifdef __SSE2__
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(target) % 64;
  if (size >= lead + 1024) {
    std::memcpy(target, source, lead);
    for (target += lead, source += lead, size -= lead; size >= 64; size -= 64)
      for (int part = 0; part < 4; ++part, target += 16, source += 16)
        _mm_stream_si128(reinterpret_cast<__m128i*>(target),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
    _mm_sfence();
  }
#endif
  std::memcpy(target, source, size);
}

// Faults in a page for writing, leaving alone whatever another thread writes there meanwhile.
inline void touch(char* byte) {
  __atomic_fetch_add(static_cast<volatile char*>(byte), 0, __ATOMIC_RELAXED);
}

// One turn of a busy wait, which leaves the core to its other hardware thread.
inline void spin() {
#ifdef __SSE2__
  for (int i = 0; i < 16; ++i) _mm_pause();
#endif
}

}  // namespace cudamem
