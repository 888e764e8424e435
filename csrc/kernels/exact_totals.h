// A tile's exact sums: each grain times its factor, rounded once to the grid, and added without error.
//
// Doing that in float64 would cost a third as much as the multiplying. But adding a float to a far larger one rounds
// it, and leaves the result in the low bits as an integer. So a grain is cut into a coarse and a fine integer by two
// such additions, straight from the tile's registers. Only a grain beyond `reach`, or a NaN, needs the plain way.

constexpr int most_tile_rows = 12, panel_vectors = panel_columns / lanes;

using TileSums = float[most_tile_rows][panel_columns];

class ExactTotals {
 public:
  // A coarse part takes 23 bits, so this many add up within 32.
  static constexpr int64_t most_grains = 511;

  ExactTotals(int64_t grains, float limit)
      : grains_(grains), reach_(std::bit_floor(static_cast<uint32_t>(std::clamp(limit / 2, 0.0f, widest_reach)))) {}

  INLINE void begin(int row, int vector, Vec factor) {
    // The integers will each hold a rounder's own bits once for every grain.
    factors_[row][vector] = factor;
    coarse_[row][vector] = Words(splat(coarse_rounder())) * -grains_;
    fine_[row][vector] = Words(splat(fine_rounder)) * -grains_;
  }

  template <int rows, int vectors>
  INLINE void add(const Vec (&grain)[rows][vectors], int first_vector) {
    const Vec rounder = splat(coarse_rounder()), both_rounders = rounder + fine_rounder;
    Words strays = strays_;
    UNROLLED for (int r = 0; r < rows; ++r) {
      UNROLLED for (int v = 0; v < vectors; ++v) {
        const Vec factor = factors_[r][first_vector + v], coarse = fma(grain[r][v], factor, rounder);
        coarse_[r][first_vector + v] += Words(coarse);
        fine_[r][first_vector + v] += Words(fma(grain[r][v], factor, both_rounders - coarse));
        strays |= Words(coarse) ^ Words(rounder);
      }
    }
    strays_ = strays;
  }

  INLINE void add(const TileSums& grain, int rows) {
    with_constant<most_tile_rows>(
        rows, [&](auto count) { add(reinterpret_cast<const Vec(&)[count][panel_vectors]>(grain), 0); });
  }

  // Whether every grain since the last call was within reach, which is when it left the rounder's exponent alone.
  INLINE bool held() {
    const bool strayed = fold(strays_ >> 23, larger)[0];
    strays_ = Words{};
    return !strayed && reach_ > 0 && grains_ <= most_grains;
  }

  INLINE void write(int row, double* out) const {
    const double coarse_unit = reach_ * 0x1p-22;
    UNROLLED for (int v = 0; v < panel_vectors; ++v) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        const Doubles coarse = widen(Ints(coarse_[row][v]), half), fine = widen(Ints(fine_[row][v]), half);
        store(out + v * lanes + half * lanes / 2, coarse * coarse_unit + fine * double{grid});
      }
    }
  }

  float factor(int row, int column) const { return factors_[row][column / lanes][column % lanes]; }

 private:
  // The fine part is at most half a coarse unit, which must stay well within the 22 bits that its rounder leaves.
  static constexpr float fine_rounder = rounder * grid, widest_reach = 0x1p44f * grid;

  float coarse_rounder() const { return 3 * reach_; }

  uint32_t grains_;
  float reach_;
  Words strays_{};
  Vec factors_[most_tile_rows][panel_vectors];
  Words coarse_[most_tile_rows][panel_vectors], fine_[most_tile_rows][panel_vectors];
};
