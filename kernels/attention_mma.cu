// Attention on mma.sync, for every head size and card: joint over two spans of rows, or causal over KV pages.
// The grid is (query tiles, heads, sequences), and rows are found one by one, so nothing is padded.
#include "flash.cuh"

// A sequence of two spans, seen as one.
struct Joint {
  Span first, second;
  DEVICE explicit Joint(const AttentionParams& p) {
    const int* row = p.sequences[blockIdx.z];
    first = {row[0], row[1]}, second = {row[2], row[3]};
  }
  DEVICE int queries() const { return first.len + second.len; }
  DEVICE int query_row(int i) const { return i < first.len ? first.start + i : second.start + i - first.len; }
  DEVICE int key_row(int i) const { return query_row(i); }
  DEVICE int visible(int) const { return queries(); }
};

struct Paged {
  PagedSequence sequence;
  const int* pages;
  DEVICE explicit Paged(const AttentionParams& p)
      : sequence(*reinterpret_cast<const PagedSequence*>(p.sequences[blockIdx.z])), pages(p.block_tables[blockIdx.z]) {}
  DEVICE int queries() const { return sequence.queries.len; }
  DEVICE int query_row(int i) const { return sequence.queries.start + i; }
  DEVICE int key_row(int i) const { return pages[i / PAGE_TOKENS] * PAGE_TOKENS + i % PAGE_TOKENS; }
  DEVICE int visible(int query) const { return min(sequence.context, sequence.context - queries() + query + 1); }
};

// Each warp takes 16 * SLABS queries. Two slabs halve the shared-memory reads; one gives short sequences more blocks.
// The outputs of a head wider than 192 do not fit the registers, so PARTS blocks share them and each repeats the
// scores.
template <class Sequence, int SIZE, int SLABS> struct AttentionMma {
  using Params = AttentionParams;
  static constexpr int PARTS = ceil_div(SIZE, 192), VALUE_SIZE = SIZE / PARTS, WARPS = PARTS > 1 ? 8 : 4;
  static constexpr int THREADS = 32 * WARPS, QUERIES = 16 * SLABS * WARPS, STEP = PARTS > 1 ? 32 : 64;
  static constexpr int KEYS = SIZE == 32 ? 128 : STEP, STAGES = SIZE == 32 ? 4 : SIZE < 128 ? 3 : 2;
  using Tile = KvTile<SIZE, KEYS, VALUE_SIZE>;
  static constexpr Geometry GEOMETRY{THREADS, QUERIES, VALUE_SIZE, STAGES * Tile::BYTES};

  DEVICE static void run(const Params& p) {
    const Sequence sequence(p);
    // Under a causal mask the last tiles are the longest, so they start first.
    const int top = (gridDim.x - 1 - blockIdx.x) * QUERIES, first = top + warp_index() * 16 * SLABS;
    const int head = blockIdx.y / PARTS, first_value = blockIdx.y % PARTS * VALUE_SIZE;
    take_turn();
    if (top >= sequence.queries()) return;
    const int keys = sequence.visible(top + QUERIES - 1);
    const auto stage = [](int tile) { return shared_base() + tile % STAGES * Tile::BYTES; };
    const auto request = [&](int tile) {
      const auto row_of = [&](int key) { return sequence.key_row(tile * KEYS + key); };
      if (tile * KEYS < keys)
        Tile::template load<THREADS>(stage(tile), p, head / p.group, first_value, keys - tile * KEYS, threadIdx.x,
                                     row_of);
      copy_commit();
    };
#pragma unroll
    for (int tile = 0; tile < STAGES - 1; ++tile) request(tile);
    Flash<SIZE, SLABS, VALUE_SIZE> flash;
    flash.load_queries([&](int i) {
      return first + i < sequence.queries() ? p.queries[sequence.query_row(first + i)] + head * SIZE : nullptr;
    });

    const int seen_by_all = sequence.visible(first),
              seen_by_any = first < sequence.queries() ? sequence.visible(first + 16 * SLABS - 1) : 0;
    for (int tile = 0; tile * KEYS < keys; ++tile) {
      copy_wait<STAGES - 2>();
      __syncthreads();
      request(tile + STAGES - 1);
#pragma unroll
      for (int offset = 0; offset < KEYS; offset += STEP) {
        const int key = tile * KEYS + offset;
        const u32 key_rows = stage(tile) + offset * Tile::Keys::BYTES,
                  value_rows = stage(tile) + Tile::VALUES + offset * Tile::Values::BYTES;
        const auto visible = [&](int i) { return sequence.visible(first + i) - key; };
        if (key < seen_by_any)
          flash.template attend<STEP>(key_rows, value_rows, p.scale, key + STEP > seen_by_all, visible);
      }
    }

#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const int query = first + 8 * i + lane_index() / 4;
      const float inverse = __fdividef(1, flash.softmax[i / 2].total(i % 2));
      if (query >= sequence.queries()) continue;
      u32* target =
          reinterpret_cast<u32*>(p.output[sequence.query_row(query)] + head * SIZE + first_value) + lane_index() % 4;
      const float* sums = flash.output[i / 2] + i % 2 * 2;
#pragma unroll
      for (int j = 0; j < VALUE_SIZE / 8; ++j)
        target[4 * j] = pack_bf16(sums[4 * j] * inverse, sums[4 * j + 1] * inverse);
    }
  }
};

#define HEAD_SIZE(size)                                           \
  KERNEL(attention_joint_##size, 2, AttentionMma<Joint, size, 1>) \
  KERNEL(attention_prefill_##size, 2, AttentionMma<Paged, size, 1>)
HEAD_SIZE(32)
HEAD_SIZE(64)
HEAD_SIZE(72)
HEAD_SIZE(80)
HEAD_SIZE(128)
#define TWO_SLABS(size) KERNEL(attention_joint_##size##_long, 2, AttentionMma<Joint, size, 2>)
TWO_SLABS(32)
TWO_SLABS(64)
TWO_SLABS(72)
TWO_SLABS(80)
KERNEL(attention_joint_384, 1, AttentionMma<Joint, 384, 1>)
