// Seeded buffers for kernel calls. Each is a heap block of its exact size, so that AddressSanitizer sees any overrun.
#pragma once

#include <cfloat>
#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "isa/instruction_set.h"
#include "kernels/all.h"

namespace seamline {

class Rig {
 public:
  // A wild rig's counts and indices are far out of range, and some of its floats are not finite.
  Rig(const InstructionSet& set, int threads, int32_t rows, bool rounds_inputs, bool wild)
      : set_(set),
        pool_(threads),
        capacity_(rows),
        count_(wild ? INT32_MAX : rows),
        rounds_inputs_(rounds_inputs),
        wild_(wild) {}

  int32_t capacity() const { return capacity_; }

  // From -1 to 1. The standard fixes the generator's numbers, but not those of its distributions.
  float* floats(int64_t size) {
    float* values = allocate<float>(size);
    for (int64_t i = 0; i < size; ++i) values[i] = static_cast<int32_t>(random_()) * 0x1p-31f;
    constexpr float strange[] = {NAN, -NAN, INFINITY, -INFINITY, FLT_MAX, -FLT_MAX};
    for (int64_t i = 0; wild_ && i < size; i += 1 + random_() % 40) values[i] = strange[random_() % std::size(strange)];
    return values;
  }

  template <typename Value>
  Integers integers(int64_t size, const Value& value) {
    constexpr int32_t far_off[] = {INT32_MIN, -17, -1, 0, 1, 1000, 1 << 20, INT32_MAX};
    int32_t* values = allocate<int32_t>(size);
    for (int64_t i = 0; i < size; ++i) values[i] = wild_ ? far_off[random_() % std::size(far_off)] : value(i);
    return {reinterpret_cast<char*>(values), size, sizeof(int32_t)};
  }

  Integers below(int32_t stop, int64_t per_row = 1) {
    return integers(capacity_ * per_row, [&](int64_t) { return random_() % stop; });
  }

  Rows input(int64_t heads, int64_t width) {
    return view(floats(capacity_ * heads * width), Dtype::float32, heads, width);
  }
  Rows ids(int32_t stop, int64_t width) { return view(below(stop, width).data, Dtype::int32, 1, width); }

  Rows output(int64_t heads, int64_t width, Dtype dtype = Dtype::float32) {
    return view(allocate<char>(capacity_ * heads * width * item_bytes(dtype)), dtype, heads, width);
  }

  Matrix matrix(const Packing& packing, int64_t stack = 1) {
    char* data = allocate<char>(stack * packing.bytes());
    const Pool::Lease lease(pool_);
    for (int64_t slot = 0; slot < stack; ++slot) {
      const char* source = reinterpret_cast<const char*>(floats(packing.outputs * packing.inputs));
      const int64_t row_bytes = packing.inputs * sizeof(float);
      set_.pack({packing, data + slot * packing.bytes(), 0, source, Format::float32, packing.outputs, row_bytes},
                pool_);
      if (packing.format != Format::fp8) continue;
      char* codes = allocate<char>(packing.outputs * packing.inputs);  // those floats served as its scales
      for (int64_t i = 0; i < packing.outputs * packing.inputs; ++i) codes[i] = random_() & 0xbf;
      set_.pack({packing, data + slot * packing.bytes(), 0, codes, Format::fp8, packing.outputs, packing.inputs},
                pool_);
    }
    const Activation activation{packing.gated ? Function::silu : Function::none};
    return {packing, data, stack, packing.bytes(), nullptr, nullptr, activation, rounds_inputs_};
  }

  Cache cache(const PageLayout& layout, int64_t pages) {
    const int64_t page_bytes = layout.heads * layout.head_bytes();
    return {layout, allocate<char>(pages * page_bytes), pages, page_bytes, rounds_inputs_};
  }

  void run(const decltype(KernelCall::kernel)& kernel) {
    const std::unique_ptr<Op> op = set_.make_op({kernel}, pool_);
    const Pool::Lease lease(pool_);
    pool_.run(*op);
  }

  // FNV-1a of every buffer.
  uint64_t digest() const {
    uint64_t hash = 0xcbf29ce484222325;
    for (const std::vector<char>& block : blocks_)
      for (unsigned char byte : block) hash = (hash ^ byte) * 0x100000001b3;
    return hash;
  }

 private:
  template <typename T>
  T* allocate(int64_t size) {
    return reinterpret_cast<T*>(blocks_.emplace_back(std::max<int64_t>(size * sizeof(T), 1)).data());
  }

  Rows view(void* data, Dtype dtype, int64_t heads, int64_t width) const {
    const int64_t head_bytes = width * item_bytes(dtype);
    return {static_cast<char*>(data), &count_, dtype, capacity_, heads, width, heads * head_bytes, head_bytes};
  }

  const InstructionSet& set_;
  Pool pool_;
  int32_t capacity_, count_;
  bool rounds_inputs_, wild_;
  std::mt19937 random_;
  std::vector<std::vector<char>> blocks_;
};

}  // namespace seamline
