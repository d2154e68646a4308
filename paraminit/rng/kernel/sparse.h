// A few elements of a normal draw: those outside some bounds, or those at given indices.
// The pairs of words that matter are collected, and go through the same sampler as a whole fill.
#pragma once

#include "samplers.h"

// float32 values, after rounding to the dtype that was drawn.
template <class Drawn>
struct Rounded {
  typedef float Element;
  INLINE void put(float* to, f32s x) { store(to, Drawn::round(x)); }
};

// Pairs of words from anywhere in a draw, laid out as if they followed one another in the stream.
struct Pairs {
  static constexpr int MOST = Stream::MOST / 2;
  static constexpr int APART = Normal::GROUP / 2;  // from a pair's first element to its second
  INLINE int slot(int pair) { return pair + (pair & -APART); }

  alignas(64) u32 words[Stream::MOST] = {};
  alignas(64) float values[Stream::MOST];
  int count = 0;

  void add(const u32* first) {
    words[slot(count)] = first[0];
    words[slot(count) + APART] = first[APART];
    count++;
  }

  // Sets `values`, and returns how many pairs there were.
  template <class Drawn>
  int sample(const Normal& normal) {
    int sampled = count;
    normal.run<Rounded<Drawn>>(words, (2 * count + BATCH - 1) / BATCH * BATCH, values);
    count = 0;
    return sampled;
  }
};

// Packed by native.py.
struct Sparse {
  i64 origin;  // words from the start of the window to element 0
  i64 drawn;   // a Format
  double mean, deviation;
};

struct Search {
  i64 start, rows, columns, row_stride;
  i64 end;        // elements from here on are left out
  i64 threshold;  // a pair whose radius comes from a smaller 24-bit number is inside the bounds
  double low, high;
};

constexpr int SCREENED = 128;  // words, which make 64 pairs

// A bit for each pair whose radius may reach a bound. This needs no logarithm.
INLINE u64 screen(const u32* words, f32s threshold) {
  u64 bits = 0;
#pragma GCC unroll 8
  for (int pair = 0; pair < SCREENED / 2; pair += LANES) {
    f32s radius = load<f32s>(words + 2 * pair), angle = load<f32s>(words + 2 * pair + LANES);
    regroup(radius, angle);
    bits |= u64(at_least(tempered((u32s)radius), threshold)) << pair;
  }
  return bits;
}

// Writes the indices of the elements outside the bounds, group by group, and returns their number.
template <class Drawn>
static i64 find_outside(const void* window, const Sparse& draw, const Search& s, i64* out) {
  const Normal normal{float(draw.mean), float(draw.deviation)};
  const float low = s.low, high = s.high;
  const f32s threshold = all(s.threshold);
  Stream stream(window);
  Pairs pairs;
  i64 indices[Pairs::MOST][2];  // -1 for an element that was not asked for
  i64 at = -draw.origin, found = 0;
  auto judge = [&] {
    int count = pairs.sample<Drawn>(normal);
    for (int pair = 0; pair < count; pair++)
      for (int side = 0; side < 2; side++) {
        float value = pairs.values[Pairs::slot(pair) + side * Pairs::APART];
        out[found] = indices[pair][side];
        found += (indices[pair][side] >= 0) & ((value < low) | (value > high));
      }
  };
  for (i64 row = 0; row < s.rows; row++) {
    const i64 start = s.start + row * s.row_stride, stop = lesser(start + s.columns, s.end);
    if (start >= stop) break;
    // The row before may have read past this group, but by less than its last `take`.
    stream.skip((start & -Normal::GROUP) - at);
    for (at = start & -Normal::GROUP; at < stop;) {
      i64 count = lesser((stop - at + SCREENED - 1) & -SCREENED, Stream::MOST);
      const u32* words = stream.take(count);
      for (const u32* last = words + count; words < last; words += SCREENED, at += SCREENED) {
        if (pairs.count > Pairs::MOST - SCREENED / 2) judge();
        for (u64 bits = screen(words, threshold); bits; bits &= bits - 1) {
          int slot = Pairs::slot(__builtin_ctzll(bits));
          for (int side = 0; side < 2; side++) {
            i64 index = at + slot + side * Pairs::APART;
            indices[pairs.count][side] = u64(index - start) < u64(stop - start) ? index : -1;
          }
          pairs.add(words + slot);
        }
      }
    }
  }
  judge();
  return found;
}

// No index may be in an earlier group than the one before it.
template <class Drawn>
static void sample_at(const void* window, const Sparse& draw, const i64* indices, i64 count,
                      float* out) {
  const Normal normal{float(draw.mean), float(draw.deviation)};
  Stream stream(window);
  Pairs pairs;
  const u32* words = nullptr;  // elements [first, at)
  i64 at = -draw.origin, first = at;
  for (i64 done = 0; done < count; done += Pairs::MOST) {
    for (i64 i = done; i < lesser(done + Pairs::MOST, count); i++) {
      if (indices[i] >= at) {
        first = indices[i] & -Normal::GROUP;
        stream.skip(first - at, Stream::COARSE);
        words = stream.take(Stream::MOST);
        at = first + Stream::MOST;
      }
      pairs.add(words + (indices[i] & ~i64(Pairs::APART)) - first);
    }
    int sampled = pairs.sample<Drawn>(normal);
    for (int pair = 0; pair < sampled; pair++)
      out[done + pair] = pairs.values[Pairs::slot(pair) + (indices[done + pair] & Pairs::APART)];
  }
}
