// Reading and writing a caller's arrays, VECTOR neighbours at a time.
//
// A vector never crosses the edge of a block or of a group.
// Defines: FLOAT, the type of the matrix; VECTOR.
#pragma once
#include "formats.cuh"

template <class Float>
struct Stored {
  using Bits = u16;
  static u16 of(float x) { return pack_halves(x, 0); }
};
template <>
struct Stored<F32> {
  using Bits = u32;
  static u32 of(float x) { return __float_as_uint(x); }
};
template <>
struct Stored<BF16> {
  using Bits = u16;
  static u16 of(float x) { return pack_halves<true>(x, 0); }
};
using Bits = Stored<FLOAT>::Bits;

template <class T>
struct alignas(lesser(16, sizeof(T) * VECTOR)) Vector {
  T at[VECTOR];
};
template <class T>
inline Vector<T> load(const T* from) {
  return *(const Vector<T>*)from;
}
template <class T, class Make>
inline void store(T* to, Make make) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) vector.at[i] = make(i);
  *(Vector<T>*)to = vector;
}
