// Runs the sampler on the strangest logits and settings that its binding lets through.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <random>
#include <string>

#include "check.h"
#include "sampler/sampler.h"

namespace seamline {
namespace {

constexpr double inf = INFINITY;

class Wild {
 public:
  template <typename T>
  T among(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }
  int64_t below(int64_t stop) { return random_() % stop; }

  std::vector<float> logits(int64_t size) {
    std::vector<float> row(size);
    const float spread = among({0.0f, 1e-44f, 1.0f, 200.0f, FLT_MAX});
    for (float& logit : row) logit = static_cast<int32_t>(random_()) * 0x1p-31f * spread;
    if (below(8) == 0) row[below(size)] = among({NAN, -NAN, INFINITY, -INFINITY});
    return row;
  }

  SampleRequest request(int64_t size) {
    SampleRequest request;
    request.position = among<int64_t>({INT64_MIN, -1, 0, INT64_MAX});
    request.seed = random_();
    request.temperature = among({0.0, 1e-320, 1e-6, 1.0, 1.0, 1e300, inf});
    request.top_p = among({0.0, 1e-320, 0.5, 1 - 1e-16, 1.0, inf});
    request.min_p = among({0.0, 0.0, 0.5, 1.0, inf});
    request.top_k = among<int64_t>({INT64_MIN, -1, 0, 0, 1, 2, size - 1, size, size + 1, INT64_MAX});
    request.top_logprobs = among<int64_t>({INT64_MIN, 0, 1, size, size + 1, INT64_MAX});
    request.repetition_penalty = among<double>({0, -1, 1e-320, 1.3, inf, NAN});
    request.logprob = below(2);
    if (below(8) == 0) request.scored_token = below(size);
    for (int64_t left = below(3); left > 0; --left) request.repeated.push_back(among<int64_t>({0, size - 1}));
    for (int64_t left = below(3); left > 0; --left)
      request.bias.emplace_back(below(size), among<double>({-inf, -1e300, 1, 1e300, inf, NAN}));
    return request;
  }

  // Too short, just right or too long.
  std::vector<char> mask(int64_t size) {
    std::vector<char> bits(among<int64_t>({0, size / 16, ceil_div(size, 8), size}));
    for (char& byte : bits) byte = random_();
    return bits;
  }

 private:
  std::mt19937 random_;
};

void check_result(const std::vector<float>& logits, const SampleRequest& request, const SampleResult& result) {
  const int64_t size = logits.size();
  const bool finite = std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
  CHECK(finite == (result.token != SampleResult::not_finite));
  CHECK(result.token >= SampleResult::nothing_allowed && result.token < size);
  for (auto [logprob, id] : result.top) CHECK(id >= 0 && id < size);
  if (result.token < 0) return;
  CHECK(std::ssize(result.top) == std::clamp<int64_t>(request.top_logprobs, 0, size));
  if (request.allowed && !request.scored_token) CHECK(request.allowed->at(result.token / 8) >> result.token % 8 & 1);
}

}  // namespace

void test_sampler() {
  for (const InstructionSet* set : instruction_sets()) {
    Wild wild;
    for (int64_t size : {1, 2, 15, 16, 17, 251, 515}) {
      Pool pool(1);  // anew, so that its scratch is no larger than this size needs
      for (int trial = 0; trial < 2000; ++trial) {
        const std::vector<float> logits = wild.logits(size);
        const std::vector<char> mask = wild.mask(size);
        SampleRequest request = wild.request(size);
        if (wild.below(3) == 0) request.allowed.emplace(mask.data(), mask.size());
        check_result(logits, request, sample(*set, pool, logits.data(), size, size, {&request, 1}).front());
      }
    }
  }
}

}  // namespace seamline
