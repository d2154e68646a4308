// What the samplers need of the CPU's widest vectors. Each lane rounds alike at either width.
#pragma once

#include "twister.h"

typedef float f32s __attribute__((vector_size(4 * LANES)));
typedef int32_t i32s __attribute__((vector_size(4 * LANES)));
typedef uint16_t u16s __attribute__((vector_size(2 * LANES)));

INLINE f32s to_float(u32s x) { return __builtin_convertvector((i32s)x, f32s); }
INLINE u32s truncated(f32s x) { return (u32s) __builtin_convertvector(x, i32s); }

#if defined(__AVX512F__)

INLINE f32s all(float x) { return _mm512_set1_ps(x); }
INLINE f32s fused(f32s a, f32s b, f32s c) { return _mm512_fmadd_ps(a, b, c); }
INLINE f32s square_root(f32s x) { return _mm512_sqrt_ps(x); }
INLINE u16s narrowed(u32s x) { return (u16s)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE u16s to_half(f32s x) { return (u16s)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE f32s from_half(u16s x) { return _mm512_cvtph_ps((__m256i)x); }

// A bit for each lane.
INLINE u32 at_least(f32s a, f32s b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

// `yes` where the top bit of `test` is set.
INLINE f32s where(u32s test, f32s yes, f32s no) {
  return _mm512_mask_blend_ps(_mm512_cmplt_epi32_mask((__m512i)test, __m512i{}), no, yes);
}

// Turns two groups of 16 into their first eights and their last eights, and back again.
INLINE void regroup(f32s& a, f32s& b) {
  f32s first = _mm512_shuffle_f32x4(a, b, 0x44);
  b = _mm512_shuffle_f32x4(a, b, 0xee);
  a = first;
}

#else

INLINE f32s all(float x) { return _mm256_set1_ps(x); }
INLINE f32s fused(f32s a, f32s b, f32s c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32s square_root(f32s x) { return _mm256_sqrt_ps(x); }
INLINE u16s to_half(f32s x) { return (u16s)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE f32s from_half(u16s x) { return _mm256_cvtph_ps((__m128i)x); }

INLINE u16s narrowed(u32s x) {
  __m256i wide = (__m256i)x;
  return (u16s)_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

INLINE u32 at_least(f32s a, f32s b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

INLINE f32s where(u32s test, f32s yes, f32s no) {
  return _mm256_blendv_ps(no, yes, (f32s)test);
}

INLINE void regroup(f32s&, f32s&) {}

#endif
