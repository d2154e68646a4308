// Jumping ahead. With p = t^n modulo the characteristic polynomial, word n + k of the sequence is
// the XOR of words i + k over the terms i of p. That is worked out for bit 0 of the words alone, as
// one carry-less product, and the recurrence then gives the other 31 bits.
#pragma once

#include "polynomial.h"

// out[k] = the XOR over i < N of the 128-bit products taps[i] * bits[i + k], for k < N.
// Karatsuba's trick, transposed: three half-size problems in place of four.
template <int N>
void correlate(const u64* taps, const u64* bits, u64* out) {
  constexpr int H = N / 2;
  alignas(32) u64 sum[N], shared[N];
  for (int i = 0; i < H; i++) sum[i] = taps[i] ^ taps[H + i];
  correlate<H>(sum, bits + H, shared);
  for (int half = 0; half < 2; half++) {
    for (int i = 0; i < N; i++) sum[i] = bits[half * H + i] ^ bits[half * H + H + i];
    correlate<H>(taps + half * H, sum, out + half * N);
    for (int i = 0; i < N; i++) out[half * N + i] ^= shared[i];
  }
}

template <>
void correlate<20>(const u64* taps, const u64* bits, u64* out) {
#if defined(__VPCLMULQDQ__) && defined(__AVX2__)
  __m256i even[5] = {}, odd[5] = {};
#pragma GCC unroll 1
  for (int i = 0; i < 20; i++) {
    __m256i tap = _mm256_set1_epi64x(taps[i]);
    for (int k = 0; k < 5; k++) {
      __m256i four = load<__m256i>(bits + i + 4 * k);
      even[k] ^= _mm256_clmulepi64_epi128(four, tap, 0);
      odd[k] ^= _mm256_clmulepi64_epi128(four, tap, 1);
    }
  }
  for (int k = 0; k < 5; k++) {
    store(out + 8 * k, _mm256_permute2x128_si256(even[k], odd[k], 0x20));
    store(out + 8 * k + 4, _mm256_permute2x128_si256(even[k], odd[k], 0x31));
  }
#elif defined(__PCLMUL__)
  for (int k = 0; k < 20; k++) {
    __m128i sum = {};
    for (int i = 0; i < 20; i += 2) {
      __m128i a = load<__m128i>(taps + i), b = load<__m128i>(bits + i + k);
      sum ^= _mm_clmulepi64_si128(a, b, 0x00) ^ _mm_clmulepi64_si128(a, b, 0x11);
    }
    store(out + 2 * k, sum);
  }
#else
  u64 low[20] = {}, high[20] = {};
  for (int i = 0; i < 20; i++)
    for (u64 tap = taps[i]; tap; tap &= tap - 1) {
      int shift = __builtin_ctzll(tap);
      for (int k = 0; k < 20; k++) {
        low[k] ^= bits[i + k] << shift;
        high[k] ^= bits[i + k] >> 1 >> (63 - shift);
      }
    }
  for (int k = 0; k < 20; k++) out[2 * k] = low[k], out[2 * k + 1] = high[k];
#endif
}

INLINE uint8_t low_bits_of_eight(const u32* x) {
#if defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(load<u32x8>(x) << 31));
#else
  uint8_t bits = 0;
  for (int i = 0; i < 8; i++) bits |= (x[i] & 1) << i;
  return bits;
#endif
}

// Bit 0 of the 2 * 64 * TOP words from window[1] on. A seeded window[0] is not on the sequence.
static void sample_low_bits(const u32* window, uint8_t* bits) {
  constexpr int STEP = 8 * TOP;
  alignas(64) u32 x[STEP + WORDS + LANES];
  memcpy(x, window, 4 * WORDS);
  for (int step = 0; step < 16; step++) {
    extend(x, WORDS, STEP + WORDS);
#pragma GCC unroll 4
    for (int i = 0; i < STEP; i += 8) *bits++ = low_bits_of_eight(x + 1 + i);
    memcpy(x, x + STEP, 4 * WORDS);
  }
}

// Turns 32 rows of bits into 32 words, in place, for eight adjacent columns of a matrix at once.
INLINE void transpose(u32x8* rows) {
  u32 mask = 0xffff;
  for (int step = 16; step; step /= 2, mask ^= mask << step)
    for (int row = 0; row < 32; row = (row + step + 1) & ~step) {
      u32x8 swapped = ((rows[row] >> step) ^ rows[row + step]) & mask;
      rows[row] ^= swapped << step;
      rows[row + step] ^= swapped;
    }
}

// The recurrence, read bit by bit, gives bit b + 1 of a word from bit b of two later words.
static void recover_window(const u64* low_bits, u32* window) {
  alignas(32) u64 plane[LIMBS + 16];
  u32x8 rows[3][32];
  memcpy(plane, low_bits, sizeof plane);
  for (int bit = 0; bit < 32; bit++) {
    int lag = bit == 31;  // the recurrence takes the top bit from the word before
    for (int part = 0; part < 3; part++) rows[part][bit] = (u32x8)bits_at(plane + 4 * part, lag);
    u64 twisted = -u64(TWIST >> bit & 1);
    for (int limb = 0; limb < (31 - bit) * 10; limb += 4)
      store(plane + limb, bits_at(plane + limb, WORDS - 1) ^ bits_at(plane + limb, MIDDLE - 1) ^
                              (load<u64x4>(low_bits + limb) & twisted));
  }
  for (int part = 0; part < 3; part++) transpose(rows[part]);
  for (int i = 0; i < WORDS; i++) window[i] = rows[i / 256][i % 32][i / 32 % 8];
}

// Writes to `to` the 624 words that start `distance` + 1 words after the start of `window`.
static void jump(const u32* window, u64 distance, u32* to) {
  alignas(32) u64 taps[LIMBS], bits[2 * LIMBS] = {}, products[2 * LIMBS], landed[LIMBS + 16] = {};
  find_taps(distance, taps);
  sample_low_bits(window, (uint8_t*)(bits + LIMBS - TOP));
  correlate<LIMBS>(taps, bits, products);
  for (int i = 0; i < TOP; i++) landed[i] = products[2 * i + 1] ^ products[2 * i + 2];
  recover_window(landed, to);
}
