// The primitives on floats that both AVX-512 sets share. A set with more features defines ISA_BEGIN first.
//
// Some are written with a full mask, since GCC 12 sees an uninitialised value in their plain forms.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>

#include "isa/macros.h"

#ifndef ISA_BEGIN
#define ISA_BEGIN TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl") namespace seamline::avx512 {
#endif
#define ISA_END \
  }             \
  TARGET_END

ISA_BEGIN

constexpr int lanes = 16, registers = 32;
VECTOR_TYPES;

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Vec load_float16(const char* address) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address)));
}

INLINE Ints load_int8(const char* address) {
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(address))));
}

INLINE Ints load_uint8(const char* address) {
  return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(address))));
}

INLINE void store_int8(void* address, Ints x) {
  _mm_storeu_si128(static_cast<__m128i*>(address), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
}

INLINE Words look_up(const void* table, Words indices) {
  const __m512i copies = _mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(table)));
  return Words(_mm512_shuffle_epi8(copies, __m512i(indices)));
}

INLINE Doubles widen(Ints x, int half) {
  const __m512i words = __m512i(x);
  return _mm512_maskz_cvtepi32_pd(0xff,
                                  half ? _mm512_extracti32x8_epi32(words, 1) : _mm512_extracti32x8_epi32(words, 0));
}

#define SEAMLINE_MASKS
INLINE Vec load_first(const float* address, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, address); }
INLINE void store_first(float* address, Vec x, int count) { _mm512_mask_storeu_ps(address, (1u << count) - 1, x); }

INLINE void store_chosen(void* address, Words x, Ints from) {
  const __mmask16 chosen = ~_mm512_movepi32_mask(__m512i(from));
  _mm512_mask_storeu_epi32(address, chosen, _mm512_maskz_permutexvar_epi32(chosen, __m512i(from), __m512i(x)));
}

ISA_END
#endif
