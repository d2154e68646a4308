// torch's float32 normal and uniform samplers, rounding for rounding. The compiler fuses nothing
// here (-ffp-contract=off): each multiply-add that is fused in torch's build is spelled out.
#pragma once

#define CPU_CAPABILITY_AVX2
#include <ATen/native/cpu/avx_mathfun.h>

#include "stream.h"
#include "vectors.h"

// One step for WAYS independent vectors: side by side, they hide each other's latency.
constexpr int WAYS = 4, BATCH = 2 * LANES * WAYS;
#define EACH _Pragma("GCC unroll 8") for (int k = 0; k < WAYS; k++)
#define TORCH(name) (_ps256_##name[0])

constexpr float UNIT = 1.0f / (1 << 24);

// The 24 random bits that torch takes from each word.
INLINE f32s tempered(u32s y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return to_float((y ^ (y >> 18)) & 0xffffff);
}

INLINE f32s tempered(const u32* words) { return tempered(load<u32s>(words)); }

struct Float32 {
  typedef float Element;
  INLINE f32s round(f32s x) { return x; }
  INLINE void put(Element* to, f32s x) { store(to, x); }
};

struct BFloat16 {
  typedef uint16_t Element;
  INLINE u32s carried(f32s x) { return (u32s)x + 0x7fff + ((u32s)x >> 16 & 1); }
  INLINE f32s round(f32s x) { return (f32s)(carried(x) & 0xffff0000); }
  INLINE void put(Element* to, f32s x) { store(to, narrowed(carried(x) >> 16)); }
};

struct Float16 {
  typedef uint16_t Element;
  INLINE f32s round(f32s x) { return from_half(to_half(x)); }
  INLINE void put(Element* to, f32s x) { store(to, to_half(x)); }
};

// sqrt(-2 log(1 - u)). The argument is in (0, 1], so none of the logarithm's guards is needed.
INLINE void radii(const f32s* uniforms, f32s* out) {
  const u32 threshold = load<u32>(_ps256_cephes_SQRTHF);
  const float coefficients[] = {TORCH(cephes_log_p1), TORCH(cephes_log_p2), TORCH(cephes_log_p3),
                                TORCH(cephes_log_p4), TORCH(cephes_log_p5), TORCH(cephes_log_p6),
                                TORCH(cephes_log_p7), TORCH(cephes_log_p8)};
  f32s x[WAYS], y[WAYS], exponent[WAYS];  // the exponent is left multiplied by 2^23
  EACH {
    u32s bits = (u32s)fused(uniforms[k], all(-UNIT), all(1));
    u32s scale = (bits - threshold) & 0xff800000;
    exponent[k] = to_float(scale);
    x[k] = (f32s)(bits - scale) - 1.0f;
    y[k] = all(TORCH(cephes_log_p0));
  }
#pragma GCC unroll 8
  for (float coefficient : coefficients) EACH y[k] = fused(y[k], x[k], all(coefficient));
  EACH {
    f32s square = x[k] * x[k];
    y[k] = fused(y[k] * x[k], square, exponent[k] * (TORCH(cephes_log_q1) * 2 * UNIT));
    y[k] = fused(square, all(-0.5f), y[k]);
  }
  EACH y[k] = fused(exponent[k], all(TORCH(cephes_log_q2) * 2 * UNIT), x[k] + y[k]);
  EACH out[k] = square_root(y[k] * -2.0f);
}

// The sine and cosine of 2 pi u.
INLINE void directions(const f32s* uniforms, f32s* sine, f32s* cosine) {
  f32s x[WAYS], whole[WAYS], square[WAYS], s[WAYS], c[WAYS];
  u32s octant[WAYS];
  EACH x[k] = uniforms[k] * (float(2 * 3.14159265358979323846) * UNIT);
  EACH octant[k] = (truncated(x[k] * TORCH(cephes_FOPI)) + 1) & ~1u;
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
    u32s swap = octant[k] << 30, flip = octant[k] << 29 & 0x80000000;
    sine[k] = (f32s)((u32s)where(swap, c[k], s[k]) ^ flip);
    cosine[k] = (f32s)((u32s)where(swap, s[k], c[k]) ^ flip ^ swap);
  }
}

// A sampler turns `count` words, a multiple of BATCH, into as many elements.
struct Normal {
  static constexpr int GROUP = 16;  // eight radii, then eight angles
  float mean, deviation;

  template <class Out>
  void run(const u32* words, i64 count, typename Out::Element* out) const {
    constexpr int PAIR = 2 * LANES;
    f32s radius[Stream::MOST / PAIR], angle[Stream::MOST / PAIR];
    const f32s shift = all(mean), scale = all(deviation);
    const i64 pairs = count / PAIR;
    for (i64 i = 0; i < pairs; i++) {
      radius[i] = tempered(words + i * PAIR);
      angle[i] = tempered(words + i * PAIR + LANES);
      regroup(radius[i], angle[i]);
    }
    for (i64 i = 0; i < pairs; i += WAYS) radii(radius + i, radius + i);
    for (i64 i = 0; i < pairs; i += WAYS) {
      f32s sine[WAYS], cosine[WAYS];
      directions(angle + i, sine, cosine);
      EACH {
        f32s first = fused(radius[i + k] * cosine[k], scale, shift);
        f32s second = fused(radius[i + k] * sine[k], scale, shift);
        regroup(first, second);
        Out::put(out + (i + k) * PAIR, first);
        Out::put(out + (i + k) * PAIR + LANES, second);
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
    const f32s low = all(from), span = all(to - from), first = Drawn::round(low);
    const f32s edge = wraps ? Drawn::round(all(to)) : all(__builtin_nanf(""));
    const bool fuse = fuses;
    for (i64 i = 0; i < count; i += LANES) {
      f32s u = tempered(words + i) * UNIT;
      f32s x = Drawn::round(fuse ? fused(u, span, low) : u * span + low);
      Out::put(out + i, where((u32s)(x == edge), first, x));
    }
  }
};
