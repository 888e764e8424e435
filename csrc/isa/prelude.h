// Each file here defines a few primitives for one instruction set, and then includes the kernels, all within a
// namespace of its own and between TARGET_BEGIN and TARGET_END.
//
// Whatever else the kernels need is included from here, before that region opens. A shared inline function compiled
// inside it could be the copy that the linker keeps, and would then crash a CPU without those instructions.
//
// An instruction set gives:
//   lanes                   floats in a vector; it divides 16
//   registers               how many vector registers there are
//   Vec, Ints, Words        vectors of float, int32_t and uint32_t; Doubles has half as many lanes
//   fma(a, b, c)            a * b + c, rounded once
//   widen(x, half)          the first or second half of the lanes of Ints, as doubles
//   load_float16(address)   widens a vector's worth
//   dot_bytes(sum, w, x)    adds to each lane its four products of (signed byte of w + byte_offset) and byte of x
//   dot_nibbles(sum, w, x)  the same with no offset, for bytes of w from 0 to 15
// if it defines SEAMLINE_HIGH_HALVES:
//   load_high_halves(address)   loads Words, with the low 16 bits of each cleared
// if it defines SEAMLINE_MASKS:
//   load_first(address, count), store_first(address, x, count)   for fewer floats than there are lanes
//   store_chosen(address, x, from)   writes x[from[i]] to word i, unless from[i] is negative
// and if it defines SEAMLINE_DOT_PAIRS:
//   round_to_pairs(a, b)    all of a, then all of b, as bfloat16
//   dot_pairs(sum, w, x)    adds to each lane its two products of bfloat16
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstring>
#include <numbers>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "floats.h"
#include "isa.h"
#include "scalar_kernels.h"

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define TARGET_BEGIN(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TARGET_END PRAGMA(clang attribute pop)
#else
#define TARGET_BEGIN(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define TARGET_END PRAGMA(GCC pop_options)
#endif

// For the loops over a register tile, which stays in registers only if they vanish.
#ifdef __SANITIZE_ADDRESS__  // Checks on every unrolled copy would take many minutes to compile.
#define UNROLLED
#define INLINE inline
#else
#define UNROLLED PRAGMA(GCC unroll 16)
#define INLINE [[gnu::always_inline]] inline
#endif

#define VECTOR_TYPES                                              \
  using Vec = float __attribute__((vector_size(4 * lanes)));      \
  using Doubles = double __attribute__((vector_size(4 * lanes))); \
  using Ints = int32_t __attribute__((vector_size(4 * lanes)));   \
  using Words = uint32_t __attribute__((vector_size(4 * lanes)))
