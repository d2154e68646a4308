// A cursor on the sequence of untempered words, in a buffer that stays in the L1 cache.
#pragma once

#include "jump.h"

class Stream {
 public:
  static constexpr i64 MOST = 1024;  // words in one `take`

  explicit Stream(const void* window) { memcpy(words, window, 4 * WORDS); }

  void skip(i64 count) {
    cursor += count;
    i64 distance = cursor - (end - WORDS) - 1;
    if (distance < WORTH_A_JUMP) return;
    cursor = distance % GRAIN;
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
  static constexpr i64 GRAIN = 1 << 12;  // nearby distances share a polynomial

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
