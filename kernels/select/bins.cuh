// Groups values into bins. select/keys.cuh has the whole scheme.
#pragma once
#include "select/keys.cuh"
#include "tables.cuh"

// A column is cut at ascending splitters. Each interval has `parts` bins: the first for values
// equal to its splitter, which catches heavy ties, and the rest evenly spaced.
//
// The first round spaces them by value, which follows ordinary data best. Later rounds space them
// by key (KEYED), which narrows any interval by a fixed number of bits. The answer relies only on
// a larger value never getting an earlier bin.
//
// In shared memory an interval takes parts + 3 rows: its splitter, the inverse of its width, a word
// for each bin, and one spare, since an odd count spreads the splitters over the banks.
template <class Real, bool KEYED, int INTERVALS> struct Bins {
  using Place = Either<KEYED, Bits<Real>, Real>;
  static constexpr int EXTRA_ROWS = 3, FIRST_BIN_ROW = 2;
  TableColumn<int> table;
  int parts;  // a power of two

  // `keys` has INTERVALS + 1 entries a column: the splitters, then where the last interval ends.
  // The caller adds the barrier.
  __device__ Bins(const Walk<1>& walk, const Bits<Real>* keys, int parts_, unsigned char* memory)
      : table(own_column<Real>(walk, memory)), parts(parts_) {
    each_own_row(walk, INTERVALS, [&](int interval) {
      const Bits<Real>* bounds = keys + i64(walk.first_column) * (INTERVALS + 1) + interval;
      const Place from = place_of(value_of<Real>(bounds[0]));
      const Place to = place_of(value_of<Real>(bounds[1]));
      const int offset = table.row(interval * interval_rows());
      table.at<Place>(offset) = from;
      table.at<Real>(offset + table.row_bytes) = 1 / fabs(Real(to - from));
    });
  }

  __device__ static Place place_of(Real x) {
    if constexpr (KEYED) return x == x ? key_of(x) : 0;
    else return x;
  }

  __device__ int interval_rows() const { return parts + EXTRA_ROWS; }
  __device__ int offset_of(int bin) const {
    return table.row(bin + EXTRA_ROWS * (bin >> log2_of(parts)) + FIRST_BIN_ROW);
  }
  __device__ int bin_at(int offset) const {
    const int row = table.index(offset);
    return row - EXTRA_ROWS * int(quick_divide(float(row), float(interval_rows()))) - FIRST_BIN_ROW;
  }

  // The offset of each value's bin. NaN lands in the first.
  template <int U> __device__ void locate(const Real (&values)[U], int (&offsets)[U]) const {
    Place places[U];
#pragma unroll
    for (int u = 0; u < U; u++) places[u] = place_of(values[u]);
    table.template find_last<8>(INTERVALS, interval_rows(), places, offsets,
                                [](Place splitter, Place x) { return splitter <= x; });
#pragma unroll
    for (int u = 0; u < U; u++) {
      const Place splitter = table.at<Place>(offsets[u]);
      const Real beyond = KEYED && places[u] < splitter ? 0 : places[u] - splitter;
      // Saturating turns NaN, which is zero times the infinite inverse of an empty width, into 0.
      const float share = __saturatef(beyond * table.at<Real>(offsets[u] + table.row_bytes));
      offsets[u] += (__float2int_ru(share * (parts - 1)) + FIRST_BIN_ROW) * table.row_bytes;
    }
  }
};
