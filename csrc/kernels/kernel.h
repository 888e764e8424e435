// What every family of kernels includes. all.h says how a kernel is written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>

#include "bindings/kernel_reader.h"
#include "bindings/object.h"
#include "isa/primitives.h"
#include "runtime/buffers.h"
#include "runtime/floats.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace seamline {

template <typename... Kernels>
struct KernelList {
  using Variant = std::variant<Kernels...>;
};

template <typename... First, typename... Second>
constexpr KernelList<First..., Second...> operator+(KernelList<First...>, KernelList<Second...>) {
  return {};
}

}  // namespace seamline
