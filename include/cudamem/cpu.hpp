// The few processor instructions that the copy engine wants, with portable stand-ins.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace cudamem {

#ifdef __x86_64__
// These copy whole cache lines to an aligned target, and fetch as much of `ahead` as they go.
inline void stream_lines(char* target, const char* source, std::size_t size, const char* ahead,
                         std::size_t ahead_size) {
  for (std::size_t line = 0; line < size; line += 64) {
    if (line < ahead_size) _mm_prefetch(ahead + line, _MM_HINT_T1);
    for (std::size_t at = line; at < line + 64; at += 16)
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
  }
}

__attribute__((target("avx512f"))) inline void stream_lines_whole(char* target, const char* source,
                                                                  std::size_t size,
                                                                  const char* ahead,
                                                                  std::size_t ahead_size) {
  for (std::size_t at = 0; at < size; at += 64) {
    if (at < ahead_size) _mm_prefetch(ahead + at, _MM_HINT_T1);
    _mm512_stream_si512(reinterpret_cast<__m512i*>(target + at), _mm512_loadu_si512(source + at));
  }
}
#endif

// One of a series of copies whose results go to memory rather than to this core's cache. As it
// ends, it fetches the start of the next one's source. `end_streaming` must follow the series.
inline void stream_bytes(char* target, const char* source, std::size_t size,
                         [[maybe_unused]] const char* next,
                         [[maybe_unused]] std::size_t next_size) {
#ifdef __x86_64__
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(target) % 64;
  if (size >= lead + 1024) {
    // Processors from before VBMI2 lower their clock for wide registers.
    const auto copy = __builtin_cpu_supports("avx512vbmi2") ? stream_lines_whole : stream_lines;
    // The processor's own prefetching stops at the end of each page, so stay a page ahead.
    const std::size_t lines = (size - lead) / 64 * 64, early = lines > 4096 ? lines - 4096 : 0;
    std::memcpy(target, source, lead);
    target += lead, source += lead;
    copy(target, source, early, source + (lines - early), early);
    copy(target + early, source + early, lines - early, next, next_size);
    target += lines, source += lines, size -= lead + lines;
  }
#endif
  std::memcpy(target, source, size);
}

inline void end_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// A memcpy whose result goes to memory rather than to this core's cache.
inline void copy_past_cache(char* target, const char* source, std::size_t size) {
  stream_bytes(target, source, size, nullptr, 0);
  if (size >= 1024) end_streaming();
}

// Hints that these bytes should move from this core's cache to the shared one. Processors that lack
// the instruction take it for a no-op.
#if defined(__x86_64__) && __has_include(<cldemoteintrin.h>)
__attribute__((target("cldemote"))) inline void demote(char* bytes, std::size_t size) {
  for (std::size_t at = 0; at < size; at += 64) _cldemote(bytes + at);
}
#else
inline void demote(char*, std::size_t) {}
#endif

// Hints that these bytes will soon be used. They need not be mapped.
inline void prefetch(const char* bytes, std::size_t size) {
  for (std::size_t at = 0; at < size; at += 64) __builtin_prefetch(bytes + at, 0, 2);
}

// Faults in a page for writing, leaving alone whatever another thread writes there meanwhile.
// Racing with those writes is its purpose, so ThreadSanitizer is told to look away.
__attribute__((no_sanitize("thread"))) inline void touch(char* byte) {
  __atomic_fetch_add(static_cast<volatile char*>(byte), 0, __ATOMIC_RELAXED);
}

// One turn of a busy wait, which leaves the core to its other hardware thread.
inline void spin() {
#ifdef __x86_64__
  for (int i = 0; i < 16; ++i) _mm_pause();
#endif
}

}  // namespace cudamem
