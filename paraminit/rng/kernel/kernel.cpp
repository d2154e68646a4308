// The entry points that native.py calls. None touches Python, and all are thread-safe.
#include "checksum.h"
#include "stream.h"

extern "C" void set_polynomial(const int* term_gaps, int count) {
  lock_cache();
  if (!gap_count) {
    memcpy(gaps, term_gaps, count * sizeof(int));
    gap_count = count;
    pthread_atfork(lock_cache, unlock_cache, unlock_cache);
  }
  unlock_cache();
}

// Moves a state, whose words torch keeps in 64 bits each, `count` words on.
extern "C" void move_window(u64* state, i64 count) {
  u32 window[WORDS];
  for (int i = 0; i < WORDS; i++) window[i] = state[i];
  Stream stream(window);
  stream.skip(count);
  const u32* moved = stream.take(WORDS);
  for (int i = 0; i < WORDS; i++) state[i] = moved[i];
}

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && \
    __has_include(<ATen/native/cpu/avx_mathfun.h>)
#include "sparse.h"

enum Format : i64 { FLOAT32, BFLOAT16, FLOAT16 };

// Packed by native.py.
struct Request {
  i64 origin;  // words from the start of the window to element 0
  i64 start, rows, columns, row_stride;
  void* out;
  i64 out_stride;
  Format drawn, stored;
  i64 normal, fuses, wraps;
  double a, b;
};

template <class Out, class Sampler>
static void fill_rows(const void* window, const Request& r, const Sampler sampler) {
  typedef typename Out::Element Element;
  constexpr i64 GROUP = Sampler::GROUP;
  Stream stream(window);
  // Ragged ends are sampled into `spare`, which holds elements [spare_start, at) of the draw.
  Element spare[BATCH];
  i64 at = -r.origin, spare_start = 0;
  for (i64 row = 0; row < r.rows; row++) {
    Element* out = (Element*)r.out + row * r.out_stride;
    i64 next = r.start + row * r.row_stride, stop = next + r.columns;
    while (next < stop) {
      if (next >= at) {
        i64 group = next / GROUP * GROUP;
        stream.skip(group - at);
        i64 count = group == next ? lesser(stop - next, Stream::MOST) / BATCH * BATCH : 0;
        if (count) {
          sampler.template run<Out>(stream.take(count), count, out);
          out += count;
          at = next += count;
          continue;
        }
        sampler.template run<Out>(stream.take(BATCH), BATCH, spare);
        spare_start = group;
        at = group + BATCH;
      }
      i64 count = lesser(stop, at) - next;
      memcpy(out, spare + next - spare_start, count * sizeof(Element));
      out += count;
      next += count;
    }
  }
}

template <class Out>
static void fill_as(const void* window, const Request& r) {
  float a = r.a, b = r.b;
  if (r.normal)
    fill_rows<Out>(window, r, Normal{a, b});
  else if (r.drawn == FLOAT32)
    fill_rows<Out>(window, r, Uniform<Float32>{a, b, r.fuses != 0, r.wraps != 0});
  else
    fill_rows<Out>(window, r, Uniform<Out>{a, b, r.fuses != 0, r.wraps != 0});
}

extern "C" int vector_bits() { return 32 * LANES; }

// `drawn` is FLOAT32 or equal to `stored`.
extern "C" void fill(const void* window, const void* request) {
  Request r = load<Request>(request);
  if (r.stored == FLOAT32) fill_as<Float32>(window, r);
  if (r.stored == BFLOAT16) fill_as<BFloat16>(window, r);
  if (r.stored == FLOAT16) fill_as<Float16>(window, r);
}

// `out` needs room for one more index than there are elements to search.
extern "C" i64 outside(const void* window, const void* sparse, const void* search, i64* out) {
  Sparse draw = load<Sparse>(sparse);
  auto find = draw.drawn == FLOAT32    ? find_outside<Float32>
              : draw.drawn == BFLOAT16 ? find_outside<BFloat16>
                                       : find_outside<Float16>;
  return find(window, draw, load<Search>(search), out);
}

extern "C" void gather(const void* window, const void* sparse, const i64* indices, i64 count,
                       float* out) {
  Sparse draw = load<Sparse>(sparse);
  auto sample = draw.drawn == FLOAT32    ? sample_at<Float32>
                : draw.drawn == BFLOAT16 ? sample_at<BFloat16>
                                         : sample_at<Float16>;
  sample(window, draw, indices, count, out);
}
#endif
