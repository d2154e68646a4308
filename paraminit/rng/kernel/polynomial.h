// Powers of t modulo the generator's characteristic polynomial, over GF(2), and their cache.
#pragma once

#include <pthread.h>

#include "twister.h"

constexpr int LIMBS = 320;  // 64-bit limbs of a polynomial; halves evenly four times
constexpr int TOP = 313;    // the limbs in use

// How far each lower term of the characteristic polynomial lies below the leading one, ascending.
static int gaps[256], gap_count;

// The 256 bits that start `bit` bits into `limbs`.
INLINE u64x4 bits_at(const u64* limbs, int bit) {
  const u64* at = limbs + (bit >> 6);
  return (load<u64x4>(at) >> (bit & 63)) | (load<u64x4>(at + 1) << 1 << (~bit & 63));
}

// Long division from the top. No gap is under 623 bits, so 512 bits are settled at a time.
static void reduce(u64* p) {
  constexpr int EDGE = DEGREE / 64;
  alignas(32) u64 quotient[2 * LIMBS + 16] = {};
  for (int limb = 616; limb >= 0; limb -= 8) {
    u64x4 low = load<u64x4>(p + limb), high = load<u64x4>(p + limb + 4);
    for (int g = gap_count - 1; g >= 0; g--) {
      int bit = 64 * limb + gaps[g];
      if (bit >= 2 * DEGREE) continue;
      if (bit + 512 <= DEGREE) break;
      low ^= bits_at(quotient, bit);
      high ^= bits_at(quotient + 4, bit);
    }
    u64* to = limb > EDGE ? quotient : p;
    store(to + limb, low);
    store(to + limb + 4, high);
    if (limb + 7 == EDGE) {
      quotient[EDGE] = p[EDGE] >> DEGREE % 64 << DEGREE % 64;
      p[EDGE] ^= quotient[EDGE];
    }
  }
}

INLINE u64 spread(u64 x) {
  x = (x | x << 16) & 0x0000ffff0000ffff;
  x = (x | x << 8) & 0x00ff00ff00ff00ff;
  x = (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
  x = (x | x << 2) & 0x3333333333333333;
  return (x | x << 1) & 0x5555555555555555;
}

// t^exponent, laid out for `correlate`: term i is bit (-i mod 64) of limb 6 + ceil(i / 64).
static void compute_taps(u64 exponent, u64* taps) {
  alignas(32) u64 p[2 * LIMBS] = {};
  u32 halves[624];
  int rest = 0;
  while (exponent >> rest >= DEGREE) rest++;
  p[(exponent >> rest) / 64] = u64(1) << (exponent >> rest) % 64;
  while (rest--) {
    memcpy(halves, p, sizeof halves);
    for (int i = 0; i < 624; i++) p[i] = spread(halves[i]) << (exponent >> rest & 1);
    reduce(p);
  }
  memset(taps, 0, 8 * LIMBS);
  for (int i = 0; i < DEGREE; i++)
    taps[LIMBS - 1 - TOP + (i + 63) / 64] |= (p[i / 64] >> i % 64 & 1) << (-i & 63);
}

// The latest 1,024 polynomials: at most 2.5 MiB, touched only as it fills.
constexpr int CACHED = 1024;
static u64 cached_exponents[CACHED], cached_taps[CACHED][LIMBS], cache_writes;
static pthread_mutex_t cache_mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock_cache() { pthread_mutex_lock(&cache_mutex); }
static void unlock_cache() { pthread_mutex_unlock(&cache_mutex); }

static void find_taps(u64 exponent, u64* taps) {
  lock_cache();
  int slot = 0, used = lesser(cache_writes, CACHED);
  while (slot < used && cached_exponents[slot] != exponent) slot++;
  if (slot < used) memcpy(taps, cached_taps[slot], 8 * LIMBS);
  unlock_cache();
  if (slot < used) return;

  compute_taps(exponent, taps);
  lock_cache();
  slot = cache_writes++ % CACHED;
  cached_exponents[slot] = exponent;
  memcpy(cached_taps[slot], taps, 8 * LIMBS);
  unlock_cache();
}
