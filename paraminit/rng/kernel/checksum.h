// The sum that ranks/checksum.py defines, in one pass. The compiler vectorizes the inner loop.
#pragma once

#include "twister.h"

template <class Bits>
static u64 mixed_sum_of(const Bits* bits, const u64* starts, i64 rows, i64 columns, u64 step) {
  constexpr u64 FIRST = 0xBF58476D1CE4E5B9, SECOND = 0x94D049BB133111EB;
  u64 sum = 0;
  for (i64 row = 0; row < rows; row++, bits += columns) {
    u64 place = starts[row];
    for (i64 i = 0; i < columns; i++, place += step) {
      u64 x = (place ^ place >> 30) * FIRST ^ (u64)(i64)bits[i];
      x = (x ^ x >> 30) * FIRST;
      x = (x ^ x >> 27) * SECOND;
      sum += x ^ x >> 31;
    }
  }
  return sum;
}

extern "C" u64 mixed_sum(const void* bits, i64 size, const u64* starts, i64 rows, i64 columns,
                         u64 step) {
  if (size == 1) return mixed_sum_of((const uint8_t*)bits, starts, rows, columns, step);
  if (size == 2) return mixed_sum_of((const int16_t*)bits, starts, rows, columns, step);
  if (size == 4) return mixed_sum_of((const int32_t*)bits, starts, rows, columns, step);
  return mixed_sum_of((const i64*)bits, starts, rows, columns, step);
}
