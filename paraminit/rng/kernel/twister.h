// The MT19937 recurrence, on a flat array of untempered words.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;
typedef u32 u32x8 __attribute__((vector_size(32)));
typedef u64 u64x4 __attribute__((vector_size(32)));

#if defined(__AVX512F__)
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
typedef u32 u32s __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))

constexpr int WORDS = 624, MIDDLE = 397, DEGREE = 19937;
constexpr u32 TWIST = 0x9908b0df;

template <class V>
INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}

INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }

// Continues x[0, from) up to `to`, rounded up to whole vectors, and returns the new length.
INLINE i64 extend(u32* x, i64 from, i64 to) {
#pragma GCC unroll 2
  for (; from < to; from += LANES) {
    const u32* old = x + from - WORDS;
    u32s next = load<u32s>(old + 1);
    u32s joined = (load<u32s>(old) & 0x80000000) | (next & 0x7fffffff);
#if defined(__AVX2__) && !defined(__AVX512F__)
    u32s twist = (u32s)_mm256_sign_epi32(_mm256_set1_epi32(TWIST), (__m256i)(next & 1));
#else
    u32s twist = -(next & 1) & TWIST;
#endif
    store(x + from, (joined >> 1) ^ twist ^ load<u32s>(old + MIDDLE));
  }
  return from;
}
