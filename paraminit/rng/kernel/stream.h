// A cursor on the sequence of untempered words, in a buffer that stays in the L1 cache.
#pragma once

#include "jump.h"

class Stream {
 public:
  static constexpr i64 MOST = 1024;  // words in one `take`
  // Jumps are rounded down to a grain, so that nearby distances share a polynomial. A coarse grain
  // suits distances that never repeat.
  static constexpr i64 FINE = 1 << 12, COARSE = 1 << 18;

  explicit Stream(const void* window) { memcpy(words, window, 4 * WORDS); }

  void skip(i64 count, i64 grain = FINE) {
    cursor += count;
    i64 distance = cursor - (end - WORDS) - 1;
    if (distance < WORTH_A_JUMP) return;
    cursor = distance % grain;
    jump(words + end - WORDS, distance - cursor, words);
    end = WORDS;
  }

  const u32* take(i64 count) {
    while (cursor + count > CAPACITY) slide();
    end = extend(words, end, cursor + count);
    cursor += count;
    return words + cursor - count;
  }

 private:
  static constexpr i64 CAPACITY = WORDS + 16 + 4 * MOST;
  static constexpr i64 WORTH_A_JUMP = 1 << 18;

  void slide() {
    end = extend(words, end, lesser(cursor, CAPACITY));
    i64 dropped = lesser(cursor, end - WORDS) & -LANES;
    memmove(words, words + dropped, 4 * (end - dropped));
    cursor -= dropped;
    end -= dropped;
  }

  alignas(64) u32 words[CAPACITY];
  i64 cursor = 0, end = WORDS;
};
