#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "floats.h"

namespace seamline {
namespace {

// SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// In [0, 1). There is no generator to carry along, so it does not matter which rank or step draws a token.
double uniform(uint64_t seed, uint64_t position) {
  constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  return (mix(mix(seed + golden_ratio) + (position + 1) * golden_ratio) >> 11) * 0x1p-53;
}

struct Candidate {
  float logit;
  int32_t id;
};

bool is_better(Candidate a, Candidate b) { return a.logit > b.logit || (a.logit == b.logit && a.id < b.id); }

class Sampler {
 public:
  Sampler(const InstructionSet& isa, int64_t vocabulary, Carver& memory)
      : isa_(isa),
        size_(vocabulary),
        edited_(memory.take<float>(vocabulary)),
        chances_(memory.take<float>(vocabulary)),
        candidates_(memory.take<Candidate>(vocabulary)) {}

  // `drawn.top` comes with the size that it is to have.
  void answer(const float* logits, const SampleRequest& draw, SampleResult& drawn) {
    const Peak peak = isa_.peak(logits, size_);
    drawn.token = !peak.finite ? SampleResult::not_finite : draw.scored_token ? *draw.scored_token : choose(logits, peak, draw);
    if (drawn.token < 0) drawn.top.clear();
    if (drawn.token < 0 || (!draw.logprob && drawn.top.empty())) return;
    const double log_total = std::log(isa_.exponentials(logits, size_, peak.value, 1, nullptr));
    const auto logprob = [&](double logit) { return logit - peak.value - log_total; };
    if (draw.logprob) drawn.logprob = logprob(logits[drawn.token]);
    std::ranges::transform(best(logits, drawn.top.size()), drawn.top.begin(),
                           [&](Candidate c) { return std::pair<double, int64_t>(logprob(c.logit), c.id); });
  }

 private:
  int64_t choose(const float* logits, Peak peak, const SampleRequest& draw) {
    if (!draw.repeated.empty() || !draw.bias.empty() || draw.allowed) {
      logits = edit(logits, draw);
      peak = isa_.peak(logits, size_);
      if (peak.value == -infinity) return SampleResult::nothing_allowed;
    }
    if (draw.temperature == 0) return peak.index;

    // Chances are relative to the best token's, which is 1.
    const float sharpness = std::clamp<double>(1 / draw.temperature, FLT_MIN, FLT_MAX);
    const double total = isa_.exponentials(logits, size_, peak.value, sharpness, chances_);
    const std::span<const Candidate> kept = keep(logits, total, draw);
    double left = uniform(draw.seed, draw.position) * mass(kept);
    for (Candidate candidate : kept)
      if ((left -= chances_[candidate.id]) < 0) return candidate.id;
    return peak.index;
  }

  const float* edit(const float* logits, const SampleRequest& draw) {
    const auto set = [&](int64_t id, double value) {
      edited_[id] = value > -infinity ? std::clamp<double>(value, -FLT_MAX, FLT_MAX) : -infinity;
    };
    std::copy_n(logits, size_, edited_);
    for (int64_t id : draw.repeated)
      set(id, logits[id] > 0 ? logits[id] / draw.repetition_penalty : logits[id] * draw.repetition_penalty);
    for (auto [id, bias] : draw.bias) set(id, edited_[id] + bias);
    if (draw.allowed) {
      const std::string_view mask = *draw.allowed;
      for (size_t id = 0; id < static_cast<size_t>(size_); ++id)
        if (id / 8 >= mask.size() || !(mask[id / 8] >> id % 8 & 1)) edited_[id] = -infinity;
    }
    return edited_;
  }

  // The tokens that top-k, top-p and min-p leave. Only as many are sorted as must be.
  std::span<Candidate> keep(const float* logits, double total, const SampleRequest& draw) {
    const float least = std::clamp<double>(draw.min_p, FLT_MIN, 1);
    if (draw.top_k > 0 && draw.top_k < size_) {
      const std::span<Candidate> ranked = best(logits, draw.top_k);
      double wanted = draw.top_p * mass(ranked) - chances_[ranked[0].id];
      size_t count = 1;
      while (count < ranked.size() && wanted > 0 && chances_[ranked[count].id] >= least)
        wanted -= chances_[ranked[count++].id];
      return ranked.first(count);
    }
    if (draw.top_p >= 1) return at_least(logits, least);

    // All tokens below this chance together hold less than 1 - top_p, so none of them is needed.
    const float needed = std::min(1.0, (1 - draw.top_p) * total / size_);
    const std::span<Candidate> heap = at_least(logits, std::max(least, needed));
    const auto is_worse = [](Candidate a, Candidate b) { return is_better(b, a); };
    std::ranges::make_heap(heap, is_worse);
    auto end = heap.end();
    double wanted = draw.top_p * total;
    do {
      wanted -= chances_[heap.front().id];
      std::pop_heap(heap.begin(), end--, is_worse);
    } while (end != heap.begin() && wanted > 0);
    return {end, heap.end()};
  }

  std::span<Candidate> at_least(const float* logits, float chance) {
    size_t count = 0;
    for (int32_t id = 0; id < size_; ++id) {
      candidates_[count] = {logits[id], id};
      count += chances_[id] >= chance;
    }
    return {candidates_, count};
  }

  // Best first.
  std::span<Candidate> best(const float* logits, int64_t count) {
    const std::span<Candidate> heap(candidates_, count);  // with its worst at the front
    if (count == 0) return heap;
    for (int32_t id = 0; id < count; ++id) heap[id] = {logits[id], id};
    std::ranges::make_heap(heap, is_better);
    for (int32_t id = count; id < size_; ++id) {
      if (logits[id] <= heap.front().logit) continue;
      std::ranges::pop_heap(heap, is_better);
      heap.back() = {logits[id], id};
      std::ranges::push_heap(heap, is_better);
    }
    std::ranges::sort_heap(heap, is_better);
    return heap;
  }

  double mass(std::span<const Candidate> candidates) const {
    double sum = 0;
    for (Candidate candidate : candidates) sum += chances_[candidate.id];
    return sum;
  }

  const InstructionSet& isa_;
  int64_t size_;
  float *edited_, *chances_;
  Candidate* candidates_;
};

}  // namespace

std::vector<SampleResult> sample(const InstructionSet& isa, Pool& pool, const float* logits, int64_t row_stride,
                          int64_t vocabulary, std::span<const SampleRequest> draws) {
  std::vector<SampleResult> answers(draws.size());
  for (size_t row = 0; row < draws.size(); ++row)
    answers[row].top.resize(std::clamp<int64_t>(draws[row].top_logprobs, 0, vocabulary));
  Carver measure;
  Sampler(isa, vocabulary, measure);
  pool.reserve(measure.used());

  Pool::Lease lease(pool);
  pool.for_each(draws.size(), draws.size() * vocabulary / 8, [&](int64_t row, char* scratch) {
    Carver memory(scratch);
    Sampler(isa, vocabulary, memory).answer(logits + row * row_stride, draws[row], answers[row]);
  });
  return answers;
}

}  // namespace seamline
