// The primitives for any CPU. The compiler maps these vectors onto whatever its baseline has.
#pragma once

#include <cmath>

#include "isa/macros.h"
#include "runtime/floats.h"

#define ISA_BEGIN namespace seamline::portable {
#define ISA_END }

ISA_BEGIN

constexpr char isa_name[] = "portable";
constexpr int lanes = 4, registers = 8, byte_offset = 0;
VECTOR_TYPES;

inline Vec fma(Vec a, Vec b, Vec c) {
  for (int i = 0; i < lanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

inline Doubles widen(Ints x, int half) { return Doubles{double(x[2 * half]), double(x[2 * half + 1])}; }

inline Vec load_float16(const char* address) {
  Vec wide{};
  for (int i = 0; i < lanes; ++i) wide[i] = from_float16(read<uint16_t>(address + 2 * i));
  return wide;
}

inline Ints load_int8(const char* address) {
  Ints wide{};
  for (int i = 0; i < lanes; ++i) wide[i] = read<int8_t>(address + i);
  return wide;
}

inline Ints load_uint8(const char* address) { return load_int8(address) & 255; }

inline void store_int8(void* address, Ints x) {
  for (int i = 0; i < lanes; ++i) static_cast<int8_t*>(address)[i] = x[i];
}

inline Words look_up(const void* table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(4 * lanes)));
  Bytes found = Bytes(indices);
  for (int i = 0; i < 4 * lanes; ++i) found[i] = static_cast<const uint8_t*>(table)[found[i]];
  return Words(found);
}

constexpr bool small_sums_in_halves = false;

inline Ints dot_bytes(Ints sum, Words w, Words x) {
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints(w << shift) >> 24) * (Ints(x << shift) >> 24);
  return sum;
}

inline Ints dot_small(Ints sum, Words w, Words x) { return dot_bytes(sum, w, x); }
inline Ints total_of_small(Ints sum) { return sum; }

ISA_END
