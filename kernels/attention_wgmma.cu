// Joint attention on Hopper, for heads of 128.
// Persistent: one thread streams 128 x 128 tiles of Q, K and V through one ring; two warpgroups take 64 queries each.
// A warpgroup issues S = Q K(j)^T and O += P(j-1) V(j-1) together, and does softmax(S) while that second GEMM and
// then the other warpgroup's two are running. Two blocks with neighbouring queries share K and V by multicast.
// Tiles never cross the end of a span: the ragged maps fill the rest with zeros.
#include "ptx/barrier.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "quantise.cuh"
#include "softmax.cuh"

// Queries and keys are of type Operand. As e4m3 they have one scale each, so the softmax is the same.
template <class Operand, bool QUANTISED> struct AttentionWgmma {
  struct Params {
    TensorMap qkv, output;
    Matrix<const int> sequences;
    int heads;
    float scale;
    QuantisedRows quantised;  // the output, if QUANTISED: a head is one block
    TensorMap codes;          // the queries and keys, if they are e4m3
  };
  static constexpr int SIZE = 128, ROWS = 128, CLUSTER = 2;
  static constexpr int BOX_BYTES = ROWS * 128;       // a tile is two boxes: columns 0-63, then 64-127
  static constexpr bool FP8 = sizeof(Operand) == 1;  // a tile of codes is one box
  static constexpr int SCORE_STEPS = SIZE * sizeof(Operand) / 32;
  static constexpr int WARP_STAGING = 16 * SIZE * 2;
  using Loads = Ring<6, 2 * BOX_BYTES, CLUSTER>;
  static constexpr Geometry GEOMETRY{384,     ROWS, 1, Loads::DATA_BYTES + 8 * WARP_STAGING + Loads::BARRIER_BYTES,
                                     CLUSTER, 64};

  // One tile of queries of one head against its whole sequence. Past the last item it has no tiles.
  struct Work {
    Span first, second;
    int head, query_tile;
    DEVICE int first_tiles() const { return ceil_div(first.len, ROWS); }
    DEVICE int tiles() const { return first_tiles() + ceil_div(second.len, ROWS); }
    // Past the last tile its length is not positive.
    DEVICE Span tile(int index) const {
      const Span span = index < first_tiles() ? first : second;
      const int offset = (index < first_tiles() ? index : index - first_tiles()) * ROWS;
      return {span.start + offset, min(span.len - offset, ROWS)};
    }
  };
  DEVICE static Work find_work(const Params& p, int item) {
    for (int sequence = 0; sequence < p.sequences.rows; ++sequence) {
      const int* row = p.sequences[sequence];
      Work work{{row[0], row[1]}, {row[2], row[3]}};
      const int per_head = ceil_div(work.tiles(), CLUSTER);
      if (item < per_head * p.heads)
        return work.head = item / per_head, work.query_tile = item % per_head * CLUSTER + blockIdx.x % CLUSTER, work;
      item -= per_head * p.heads;
    }
    return {};
  }

  // Ring order: Q K0, K1 V0, K2 V1, ..., then the next item's Q K0 before this item's last V.
  DEVICE static void produce(const Params& p, const Loads& ring) {
    u32 load = 0;
    const auto fetch = [&](int head, Span rows, bool shared) {
      const auto at = [&](int half) { return ragged(head * SIZE + half * 64, rows.start, rows.len); };
      ring.acquire(load);
      if (const int half = blockIdx.x % CLUSTER; shared)
        tma_load<CLUSTER>(ring.slot(load) + half * BOX_BYTES, ring.full(load), p.qkv, at(half));
      else
        tma_load(ring.slot(load), ring.full(load), p.qkv, at(0)),
            tma_load(ring.slot(load) + BOX_BYTES, ring.full(load), p.qkv, at(1));
      ++load;
    };
    const auto fetch_operand = [&](int head, Span rows, bool shared) {
      if constexpr (FP8) {
        const int4 at = ragged(head * SIZE, rows.start, rows.len);
        ring.acquire(load, BOX_BYTES);
        if (!shared) tma_load(ring.slot(load), ring.full(load), p.codes, at);
        else if (blockIdx.x % CLUSTER == 0) tma_load<CLUSTER>(ring.slot(load), ring.full(load), p.codes, at);
        ++load;
      } else {
        fetch(head, rows, shared);
      }
    };
    Span values{};
    int value_head;
    for (int item = blockIdx.x / CLUSTER;; item += gridDim.x / CLUSTER) {
      const Work work = find_work(p, item);
      if (!work.tiles()) break;
      // With an odd number of tiles the last block only keeps its partner company, and stores nothing.
      fetch_operand(work.head, work.tile(min(work.query_tile, work.tiles() - 1)), false);
#pragma unroll 1
      for (int index = 0; index < work.tiles(); ++index) {
        fetch_operand(p.heads + work.head, work.tile(index), true);
        if (values.len) fetch(value_head, values, true);
        values = work.tile(index), value_head = 2 * p.heads + work.head;
      }
    }
    fetch(value_head, values, true);
    ring.drain(load);
  }

  // What a consumer keeps of a Work.
  struct Item {
    int tiles, first_len, second_len, head;
    Span rows;  // this warp's queries
    DEVICE Item(const Work& work, int first_row)
        : tiles(work.tiles()),
          first_len(work.first.len),
          second_len(work.second.len),
          head(work.head),
          rows(work.tile(work.query_tile)) {
      rows = {rows.start + first_row, min(rows.len - first_row, 16)};
    }
    DEVICE int keys_from(int index) const { return Work{{0, first_len}, {0, second_len}}.tile(index).len; }
  };

  DEVICE static void store(const Params& p, u32 staging, const Item& item, const float (&output)[64], float2 sums) {
    const int lane = lane_index();
    const float inverse[2] = {__fdividef(1, lane_sum<4>(sums.x)), __fdividef(1, lane_sum<4>(sums.y))};
    const auto pair = [&](int i) {
      return pack_bf16(output[2 * i] * inverse[i % 2], output[2 * i + 1] * inverse[i % 2]);
    };
    tma_store_wait<0>();
    __syncwarp();
    if constexpr (QUANTISED) {
      const float2 scales = stage_quantised(staging, output);
      store_scales(p.quantised, item.rows.start, item.rows.len, item.head,
                   {scales.x * inverse[0], scales.y * inverse[1]});
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j)
        store_fragment(staging + j / 4 * 2048 + swizzled(lane % 16, j % 4 * 32 + lane / 16 * 16),
                       {pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3)});
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one() && item.rows.len > 0) {
#pragma unroll
      for (int box = 0; box < (QUANTISED ? 1 : 2); ++box)
        tma_store(staging + box * 2048, p.output, ragged(item.head * SIZE + box * 64, item.rows.start, item.rows.len));
      tma_store_commit();
    }
  }

  DEVICE static void consume(const Params& p, const Loads& ring, int warp, u32 staging) {
    const int group = warp / 4, first_row = warp * 16, lane = lane_index();
    float scores[64], output[64];
    u32 queries[SCORE_STEPS][4], probabilities[8][4];
    Softmax softmax;

    const auto read_queries = [&](u32 load) {
      ring.wait(load);
#pragma unroll
      for (int j = 0; j < SCORE_STEPS; ++j)
        load_fragment(queries[j], ring.slot(load) + j / 4 * BOX_BYTES +
                                      swizzled(first_row + lane % 16, j % 4 * 32 + lane / 16 * 16));
    };
    const auto issue_scores = [&](u32 load) {
      const Descriptor keys = k_major(ring.slot(load));
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < SCORE_STEPS; ++j)
        wgmma<Operand, K_MAJOR>(scores, queries[j], keys + (j / 4 * BOX_BYTES + j % 4 * 32), j > 0);
      wgmma_commit();
    };
    const auto issue_output = [&](u32 load, bool accumulate) {
      ring.wait(load);
      const Descriptor values = mn_major(ring.slot(load), BOX_BYTES);
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < 8; ++j)
        wgmma<bf16, MN_MAJOR>(output, probabilities[j], values + j * 2048, accumulate || j > 0);
      wgmma_commit();
    };
    // Issues both GEMMs in this warpgroup's turn, on a load of K and the next of V. Returns when the scores are
    // ready.
    const auto issue_both = [&](u32 load, bool accumulate) {
      ring.wait(load);
      barrier_sync(1 + group, 256);
      issue_scores(load);
      issue_output(load + 1, accumulate);
      barrier_arrive(2 - group, 256);
      wgmma_wait<1>(), pin(scores);
      ring.release(load);
    };
    const auto weigh = [&](int keys) {
      if (keys < ROWS) Softmax::mask(scores, {keys, keys});
      softmax.update(scores, p.scale);
    };
    const auto finish_output = [&](u32 load) { pin(scores), wgmma_wait<0>(), pin(output), ring.release(load); };
    const auto pack = [&] { pack_fragments(probabilities, scores), pin(probabilities); };

    int index = blockIdx.x / CLUSTER;
    Item item(find_work(p, index), first_row);
    if (group == 1) barrier_arrive(1, 256);
    read_queries(0);
    ring.wait(1);
    issue_scores(1);
    wgmma_wait<0>(), pin(scores);
    ring.release(0), ring.release(1);
    weigh(item.keys_from(0));
    pack();
    u32 load = 2;
    for (;; load += 3) {
      const Item next(find_work(p, index += gridDim.x / CLUSTER), first_row);
      for (int tile = 1; tile < item.tiles; ++tile, load += 2) {
        const int keys = item.keys_from(tile);
        issue_both(load, tile > 1);
        weigh(keys);
        finish_output(load + 1);
        softmax.rescale(output), pin(output);
        pack();
      }
      if (!next.tiles) break;
      const float2 sums = {softmax.sum[0], softmax.sum[1]};
      read_queries(load);
      issue_both(load + 1, item.tiles > 1);
      ring.release(load);
      softmax = {};
      weigh(next.keys_from(0));
      finish_output(load + 2);
      pack();
      store(p, staging, item, output, sums);
      item = next;
    }
    issue_output(load, item.tiles > 1);
    wgmma_wait<0>(), pin(output);
    ring.release(load);
    store(p, staging, item, output, {softmax.sum[0], softmax.sum[1]});
    if (group == 0) barrier_sync(1, 256);  // takes up the other warpgroup's last arrival
    tma_store_wait<0>();
  }

  DEVICE static void run(const Params& p) {
    const u32 staging = shared_base() + Loads::DATA_BYTES;
    const Loads ring{shared_base(), staging + 8 * WARP_STAGING};
    const int warp = warp_index();
    if (threadIdx.x == 0) prefetch(p.qkv), prefetch(p.output);
    if (FP8 && threadIdx.x == 0) prefetch(p.codes);
    const bool idle = !find_work(p, blockIdx.x / CLUSTER).tiles();
    ring.init(8);
    take_turn();
    if (idle) return;
    if (warp < 4) {
      shrink_registers<40>();
      if (warp == 0 && elect_one()) produce(p, ring);
    } else {
      grow_registers<232>();
      consume(p, ring, warp - 4, staging + (warp - 4) * WARP_STAGING);
    }
  }
};

KERNEL(attention_wgmma_128, 1, AttentionWgmma<bf16, false>)
KERNEL(attention_wgmma_128_quantised, 1, AttentionWgmma<bf16, true>)
KERNEL(attention_fp8_wgmma_128, 1, AttentionWgmma<e4m3, false>)
KERNEL(attention_fp8_wgmma_128_quantised, 1, AttentionWgmma<e4m3, true>)
