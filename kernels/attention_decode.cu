// QK norm, RoPE, the KV append and attention, for one new token per sequence.
// The grid is (splits, KV heads, sequences).
// The query heads of a KV head are the rows of one tile, so each page is read once. A split has a fixed length and the
// last block to finish merges the splits in order, so a result does not depend on the batch.
#include "flash.cuh"
#include "rope.cuh"

struct DecodeParams {
  AttentionParams attention;
  RotateParams rotate;
};

// Each warp streams its own pages through its own slots, with no barrier between them.
// In the last merge a thread takes MERGED columns at a time.
template <int SIZE, int WARPS, int MERGED = 1> struct AttentionDecode {
  using Params = DecodeParams;
  using Page = KvTile<SIZE, PAGE_TOKENS>;
  static constexpr int THREADS = 32 * WARPS, STAGES = 2, PAGES_PER_WARP = 4, SPLIT_PAGES = WARPS * PAGES_PER_WARP;
  static constexpr int WARP_BYTES = STAGES * Page::BYTES;
  // A head's partial result: SIZE unnormalised outputs, then their reference and their sum.
  static constexpr int PARTIAL = SIZE + 2;
  static_assert(16 * PARTIAL * sizeof(float) <= WARP_BYTES);
  static constexpr int HEAD_LANES = SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : 16, SPLIT_TOKENS = SPLIT_PAGES * PAGE_TOKENS;
  static constexpr int QUERY_STRIDE = SIZE + 8;  // padded against bank conflicts
  static constexpr Geometry GEOMETRY{THREADS, SPLIT_PAGES, PARTIAL, WARPS * WARP_BYTES};

  // COLUMNS neighbouring columns of `count` partial results that lie `stride` floats apart.
  template <int COLUMNS> struct Merged {
    float outputs[COLUMNS] = {}, top = Softmax::LOWEST, sum = 0;

    template <class T> DEVICE Merged(const T* partial, int count, int stride, int column) {
#pragma unroll 4
      for (int i = 0; i < count; ++i, partial += stride) {
        const float own_top = partial[SIZE], own_sum = partial[SIZE + 1];
        const float most = fmaxf(top, own_top), older = exp2_approx(top - most), newer = exp2_approx(own_top - most);
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) outputs[j] = fmaf(outputs[j], older, partial[column + j] * newer);
        top = most, sum = fmaf(sum, older, own_sum * newer);
      }
    }
  };

  // A warp's share of a split: every WARPS-th page.
  struct Pages {
    int warp, numbers[PAGES_PER_WARP], tokens;  // tokens: from the first of these pages to the end of the context

    DEVICE Pages(const AttentionParams& p, int context) : warp(warp_index()) {
      const int first = blockIdx.x * SPLIT_PAGES + warp;
      tokens = context - first * PAGE_TOKENS;
#pragma unroll
      for (int i = 0; i < PAGES_PER_WARP; ++i)
        numbers[i] = keys_in(i) > 0 ? p.block_tables[blockIdx.z][first + i * WARPS] : -1;
    }
    DEVICE int keys_in(int i) const { return tokens - i * WARPS * PAGE_TOKENS; }
    DEVICE u32 slot(int i) const { return shared_base() + warp * WARP_BYTES + i % STAGES * Page::BYTES; }
    DEVICE void request(const AttentionParams& p, int i) const {
      if (i < PAGES_PER_WARP && keys_in(i) > 0)
        Page::template load<32>(slot(i), p, blockIdx.y, 0, keys_in(i), lane_index(),
                                [&](int key) { return numbers[i] * PAGE_TOKENS + key; });
      copy_commit();
    }
    DEVICE void fill_slots(const AttentionParams& p) const {
#pragma unroll
      for (int i = 0; i < STAGES; ++i) request(p, i);
    }
  };

  // Lists the rows that are appended to a warp's pages. Returns whether one of them goes to the pages in its slots.
  DEVICE static bool find_new_rows(const RotateParams& p, const Pages& pages, int* rows, int& count) {
    bool stale = false;
    for (int row = lane_index(); row < p.slots.rows; row += 32) {
      const int slot = *p.slots[row];
#pragma unroll
      for (int i = 0; i < PAGES_PER_WARP; ++i)
        if (slot >= 0 && slot / PAGE_TOKENS == pages.numbers[i])
          rows[atomicAdd(&count, 1) % SPLIT_TOKENS] = row, stale |= i < STAGES;
    }
    return __any_sync(ALL_LANES, stale);
  }

  // Finishes the block's queries, and appends the keys and values of its new rows. A text's draft tokens are
  // sequences that share pages. Each of their blocks appends them all, with the same bits, and so waits for no other.
  DEVICE static void rotate(const Params& params, int query_row, const int* new_rows, int count, bf16* queries) {
    const RotateParams& p = params.rotate;
    const HeadPart<HEAD_LANES> part(p);
    const int group = params.attention.group, items = group + 2 * count;
    for (int first = 0; first < items; first += THREADS / HEAD_LANES) {
      const int item = first + threadIdx.x / HEAD_LANES, appended = min(item, items - 1) - group;
      const bool query = appended < 0;
      const int row = query ? query_row : new_rows[appended / 2], slot = *p.slots[row];
      const int cache_head = appended % 2 * p.kv_heads + blockIdx.y;
      const int head = query ? blockIdx.y * group + group + appended : p.query_heads + cache_head;
      auto values = part.load(p.qkv[row] + head * SIZE);
      part.rotate(p, head, values, part.norm_weights(p, row, !query), part.turns(p, row));
      if (item < items) part.store(values, query ? queries + item * QUERY_STRIDE : p.cache[slot] + cache_head * SIZE);
    }
  }

  DEVICE static float* warp_partials() { return static_cast<float*>(__cvta_shared_to_generic(shared_base())); }

  // Leaves the warp's partial results where its pages were.
  DEVICE static void attend(const AttentionParams& p, const Pages& pages, const bf16* queries) {
    const int lane = lane_index();
    Flash<SIZE, 1> flash;
    flash.load_queries([&](int i) { return i < p.group ? queries + i * QUERY_STRIDE : nullptr; });
#pragma unroll
    for (int i = 0; i < PAGES_PER_WARP; ++i) {
      const int keys = pages.keys_in(i);
      if (keys <= 0) break;
      copy_wait<STAGES - 1>();
      __syncwarp();
      flash.template attend<PAGE_TOKENS>(pages.slot(i), pages.slot(i) + Page::VALUES, p.scale, keys < PAGE_TOKENS,
                                         [&](int) { return keys; });
      __syncwarp();
      pages.request(p, i + STAGES);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = 8 * half + lane / 4;
      const float sum = flash.softmax[0].total(half);
      if (head >= p.group) continue;
      float2* partial = reinterpret_cast<float2*>(warp_partials() + pages.warp * WARP_BYTES / 4 + head * PARTIAL);
#pragma unroll
      for (int j = 0; j < SIZE / 8; ++j)
        partial[4 * j + lane % 4] = {flash.output[0][4 * j + 2 * half], flash.output[0][4 * j + 2 * half + 1]};
      if (lane % 4 == 0) partial[SIZE / 2] = {flash.softmax[0].top[half], sum};
    }
  }

  DEVICE static void run(const Params& params) {
    __shared__ __align__(16) bf16 queries[16 * QUERY_STRIDE];
    __shared__ int new_rows[SPLIT_TOKENS];
    __shared__ int new_count;
    const AttentionParams& p = params.attention;
    const auto sequence = *reinterpret_cast<const PagedSequence*>(p.sequences[blockIdx.z]);
    const int context = sequence.queries.len ? sequence.context : 0, splits = ceil_div(context, SPLIT_TOKENS);
    let_next_kernel_start();
    if (blockIdx.x >= splits) return wait_for_previous_kernel();

    // Earlier passes wrote the old keys, so they are fetched while the previous kernel runs.
    const Pages pages(p, context);
    pages.fill_slots(p);
    if (params.rotate.norm && threadIdx.x < 2 * SIZE / 8)
      prefetch_l1(params.rotate.norm[sequence.queries.start] + 8 * threadIdx.x);
    if (threadIdx.x == 0) new_count = 0;
    __syncthreads();
    const bool stale = find_new_rows(params.rotate, pages, new_rows, new_count);
    __syncthreads();
    wait_for_previous_kernel();

    rotate(params, sequence.queries.start, new_rows, min(new_count, SPLIT_TOKENS), queries);
    __syncthreads();
    if (stale) copy_wait<0>(), pages.fill_slots(p);
    attend(p, pages, queries);
    __syncthreads();

    const int team = blockIdx.z * gridDim.y + blockIdx.y, split_floats = p.group * PARTIAL;
    float* split_partials = p.partials + int64_t(team) * gridDim.x * split_floats;
    bf16* output = p.output[sequence.queries.start] + blockIdx.y * p.group * SIZE;
    for (int i = threadIdx.x; i < p.group * SIZE; i += THREADS) {
      const int head = i / SIZE, column = i % SIZE;
      const Merged<1> merged(warp_partials() + head * PARTIAL, WARPS, WARP_BYTES / 4, column);
      float* partial = split_partials + blockIdx.x * split_floats + head * PARTIAL;
      if (splits == 1) output[i] = bf16(merged.outputs[0] / merged.sum);
      else partial[column] = merged.outputs[0];
      if (splits > 1 && column == 0) partial[SIZE] = merged.top, partial[SIZE + 1] = merged.sum;
    }
    if (splits == 1) return;

    // The counter wraps to zero as the last block arrives, ready for the next launch.
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      last = atomicInc(reinterpret_cast<u32*>(p.arrivals) + team, splits - 1) == splits - 1;
      __threadfence();
    }
    if (!__syncthreads_or(last)) return;
    for (int i = MERGED * threadIdx.x; i < p.group * SIZE; i += MERGED * THREADS) {
      const volatile float* partials = split_partials + i / SIZE * PARTIAL;
      const Merged<MERGED> merged(partials, splits, split_floats, i % SIZE);
#pragma unroll
      for (int j = 0; j < MERGED; ++j) output[i + j] = bf16(merged.outputs[j] / merged.sum);
    }
  }
};

KERNEL(attention_decode_32, 1, AttentionDecode<32, 16>)
KERNEL(attention_decode_64, 2, AttentionDecode<64, 8>)
KERNEL(attention_decode_72, 3, AttentionDecode<72, 4>)
KERNEL(attention_decode_80, 3, AttentionDecode<80, 4>)
KERNEL(attention_decode_128, 3, AttentionDecode<128, 4>)
KERNEL(attention_decode_128_wide_merge, 3, AttentionDecode<128, 4, 4>)
