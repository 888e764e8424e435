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

inline Ints dot_bytes(Ints sum, Words w, Words x) {
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints(w << shift) >> 24) * (Ints(x << shift) >> 24);
  return sum;
}

inline Ints dot_nibbles(Ints sum, Words w, Words x) { return dot_bytes(sum, w, x); }

ISA_END
