// Penalties, a grammar's mask, and the best few scores of a row, so that the host samples without reading the row.
// A block takes one row. Each thread holds the best score of its own columns that has not been listed yet.
#include "ranking.cuh"

struct TopK {
  struct Job {
    int count;
    float inverse_temperature, repetition_penalty;
    int first_penalty, penalties, mask;
  };
  struct Penalty {
    int token;
    float amount;
  };
  struct Params {
    Matrix<const float> logits;
    const Job* jobs;
    const Penalty* penalties;
    Matrix<const u32> masks;
    Matrix<float> scores;
    Matrix<int> best_tokens;
    Matrix<float> best_scores, totals;
    int width;
  };
  static constexpr int THREADS = 1024;
  static constexpr Geometry GEOMETRY{THREADS};

  DEVICE static void write_scores(const Params& p, const Job& job, float* scores) {
#pragma unroll 8
    for (int column = threadIdx.x; column < p.width; column += THREADS) {
      const bool is_allowed = job.mask < 0 || p.masks[job.mask][column / 32] >> column % 32 & 1;
      scores[column] = is_allowed ? p.logits[blockIdx.x][column] : -INFINITY;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < job.penalties; index += THREADS) {
      const auto [token, amount] = p.penalties[job.first_penalty + index];
      const float logit = scores[token];
      // The intrinsic keeps the product out of an FMA, so that the bits are those of the CPU.
      scores[token] = (logit < 0 ? __fmul_rn(logit, job.repetition_penalty) : logit / job.repetition_penalty) - amount;
    }
    __syncthreads();
  }

  DEVICE static void write_total(const Params& p, const Job& job, const float* scores, float largest) {
    __shared__ float warps[32];
    float sum = 0;
#pragma unroll 8
    for (int column = threadIdx.x; column < p.width; column += THREADS)
      sum += exp2_approx((scores[column] - largest) * job.inverse_temperature * LOG2_E);
    sum = lane_sum<32>(sum);
    if (lane_index() == 0) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = lane_sum<32>(warps[lane_index()]);
    if (threadIdx.x == 0) *p.totals[blockIdx.x] = sum;
  }

  DEVICE static void run(const Params& p) {
    // Two reductions take turns, so that neither needs a second barrier before its memory is used again.
    __shared__ Ranked winners[32], followers[32];
    const Job job = p.jobs[blockIdx.x];
    take_turn();
    if (job.count == 0) return;
    float* scores = p.scores[blockIdx.x];
    write_scores(p, job, scores);
    Ranked own = Ranked::last();
#pragma unroll 8
    for (int column = threadIdx.x; column < p.width; column += THREADS) own.keep_better(scores[column], column);

    for (int place = 0; place < job.count; ++place) {
      const Ranked winner = block_best(own, winners);
      if (threadIdx.x == 0) {
        p.best_tokens[blockIdx.x][place] = winner.column;
        p.best_scores[blockIdx.x][place] = scores[winner.column];
      }
      if (place == 0 && job.inverse_temperature > 0) write_total(p, job, scores, scores[winner.column]);
      // All threads look for the next best of the winning thread's columns, which takes one load each.
      const int owner = winner.column % THREADS;
      Ranked follower = Ranked::last();
      for (int column = owner + threadIdx.x * THREADS; column < p.width; column += THREADS * THREADS)
        if (winner.beats(scores[column], column)) follower.keep_better(scores[column], column);
      follower = block_best(follower, followers);
      if (threadIdx.x == owner) own = follower;
    }
  }
};

KERNEL(top_k, 1, TopK)
