// torch's float32 normal and uniform samplers, rounding for rounding. The compiler fuses nothing
// here (-ffp-contract=off): each multiply-add that is fused in torch's build is spelled out.
#pragma once

#define CPU_CAPABILITY_AVX2
#include <ATen/native/cpu/avx_mathfun.h>

#include "stream.h"

typedef __m256 f32x8;

// One step for WAYS independent vectors: side by side, they hide each other's latency.
constexpr int WAYS = 4, BATCH = 16 * WAYS;
#define EACH _Pragma("GCC unroll 8") for (int k = 0; k < WAYS; k++)
#define TORCH(name) (_ps256_##name[0])

constexpr float UNIT = 1.0f / (1 << 24);

INLINE f32x8 all(float x) { return _mm256_set1_ps(x); }
INLINE f32x8 fused(f32x8 a, f32x8 b, f32x8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32x8 to_float(u32x8 x) { return _mm256_cvtepi32_ps((__m256i)x); }

// The 24 random bits that torch takes from each of eight words.
INLINE f32x8 tempered(const u32* words) {
  u32x8 y = load<u32x8>(words);
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return to_float((y ^ (y >> 18)) & 0xffffff);
}

struct Float32 {
  typedef float Element;
  INLINE f32x8 round(f32x8 x) { return x; }
  INLINE void put(Element* to, f32x8 x) { store(to, x); }
};

struct BFloat16 {
  typedef uint16_t Element;
  INLINE u32x8 carried(f32x8 x) { return (u32x8)x + 0x7fff + ((u32x8)x >> 16 & 1); }
  INLINE f32x8 round(f32x8 x) { return (f32x8)(carried(x) & 0xffff0000); }
  INLINE void put(Element* to, f32x8 x) {
    __m256i wide = (__m256i)(carried(x) >> 16);
    store(to, _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
  }
};

struct Float16 {
  typedef uint16_t Element;
  INLINE __m128i narrow(f32x8 x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  INLINE f32x8 round(f32x8 x) { return _mm256_cvtph_ps(narrow(x)); }
  INLINE void put(Element* to, f32x8 x) { store(to, narrow(x)); }
};

// sqrt(-2 log(1 - u)). The argument is in (0, 1], so none of the logarithm's guards is needed.
INLINE void radii(const float* uniforms, f32x8* out) {
  const u32 threshold = load<u32>(_ps256_cephes_SQRTHF);
  const float coefficients[] = {TORCH(cephes_log_p1), TORCH(cephes_log_p2), TORCH(cephes_log_p3),
                                TORCH(cephes_log_p4), TORCH(cephes_log_p5), TORCH(cephes_log_p6),
                                TORCH(cephes_log_p7), TORCH(cephes_log_p8)};
  f32x8 x[WAYS], y[WAYS], exponent[WAYS];  // the exponent is left multiplied by 2^23
  EACH {
    u32x8 bits = (u32x8)fused(load<f32x8>(uniforms + 16 * k), all(-UNIT), all(1));
    u32x8 scale = (bits - threshold) & 0xff800000;
    exponent[k] = to_float(scale);
    x[k] = (f32x8)(bits - scale) - 1.0f;
    y[k] = all(TORCH(cephes_log_p0));
  }
#pragma GCC unroll 8
  for (float coefficient : coefficients) EACH y[k] = fused(y[k], x[k], all(coefficient));
  EACH {
    f32x8 square = x[k] * x[k];
    y[k] = fused(y[k] * x[k], square, exponent[k] * (TORCH(cephes_log_q1) * 2 * UNIT));
    y[k] = fused(square, all(-0.5f), y[k]);
  }
  EACH y[k] = fused(exponent[k], all(TORCH(cephes_log_q2) * 2 * UNIT), x[k] + y[k]);
  EACH out[k] = _mm256_sqrt_ps(y[k] * -2.0f);
}

// The sine and cosine of 2 pi u.
INLINE void directions(const float* uniforms, f32x8* sine, f32x8* cosine) {
  f32x8 x[WAYS], whole[WAYS], square[WAYS], s[WAYS], c[WAYS];
  u32x8 octant[WAYS];
  EACH x[k] = load<f32x8>(uniforms + 16 * k) * (float(2 * 3.14159265358979323846) * UNIT);
  EACH octant[k] = ((u32x8)_mm256_cvttps_epi32(x[k] * TORCH(cephes_FOPI)) + 1) & ~1u;
  EACH whole[k] = to_float(octant[k]);
  EACH x[k] = fused(whole[k], all(TORCH(minus_cephes_DP1)), x[k]);
  EACH x[k] = fused(whole[k], all(TORCH(minus_cephes_DP2)), x[k]);
  EACH x[k] = fused(whole[k], all(TORCH(minus_cephes_DP3)), x[k]);
  EACH square[k] = x[k] * x[k];
  EACH s[k] = fused(all(TORCH(sincof_p0)), square[k], all(TORCH(sincof_p1)));
  EACH s[k] = fused(s[k], square[k], all(TORCH(sincof_p2)));
  EACH s[k] = fused(s[k] * square[k], x[k], x[k]);
  EACH c[k] = fused(all(TORCH(coscof_p0)), square[k], all(TORCH(coscof_p1)));
  EACH c[k] = fused(c[k], square[k], all(TORCH(coscof_p2)));
  EACH c[k] = fused(c[k] * square[k], square[k], square[k] * -0.5f) + 1.0f;
  EACH {
    u32x8 swap = octant[k] << 30, flip = octant[k] << 29 & 0x80000000;
    sine[k] = (f32x8)((u32x8)_mm256_blendv_ps(s[k], c[k], (f32x8)swap) ^ flip);
    cosine[k] = (f32x8)((u32x8)_mm256_blendv_ps(c[k], s[k], (f32x8)swap) ^ flip ^ swap);
  }
}

// A sampler turns `count` words, a multiple of BATCH, into as many elements.
struct Normal {
  static constexpr int GROUP = 16;  // eight radii, then eight angles
  float mean, deviation;

  template <class Out>
  void run(const u32* words, i64 count, typename Out::Element* out) const {
    alignas(32) float uniforms[Stream::MOST];
    f32x8 radius[Stream::MOST / 16], shift = all(mean), scale = all(deviation);
    for (i64 i = 0; i < count; i += 8) store(uniforms + i, tempered(words + i));
    for (i64 i = 0; i < count; i += BATCH) radii(uniforms + i, radius + i / 16);
    for (i64 i = 0; i < count; i += BATCH) {
      f32x8 sine[WAYS], cosine[WAYS];
      directions(uniforms + i + 8, sine, cosine);
      EACH {
        Out::put(out + i + 16 * k, fused(radius[i / 16 + k] * cosine[k], scale, shift));
        Out::put(out + i + 16 * k + 8, fused(radius[i / 16 + k] * sine[k], scale, shift));
      }
    }
  }
};

template <class Drawn>
struct Uniform {
  static constexpr int GROUP = 1;
  float from, to;
  bool fuses;  // whether this build of torch fuses the multiply-add
  bool wraps;  // whether it turns a value that rounds to `to` into `from`

  template <class Out>
  void run(const u32* words, i64 count, typename Out::Element* out) const {
    const f32x8 low = all(from), span = all(to - from), first = Drawn::round(low);
    const f32x8 edge = wraps ? Drawn::round(all(to)) : all(__builtin_nanf(""));
    const bool fuse = fuses;
    for (i64 i = 0; i < count; i += 8) {
      f32x8 u = tempered(words + i) * UNIT;
      f32x8 x = Drawn::round(fuse ? fused(u, span, low) : u * span + low);
      Out::put(out + i, _mm256_blendv_ps(x, first, _mm256_cmp_ps(x, edge, _CMP_EQ_OQ)));
    }
  }
};
