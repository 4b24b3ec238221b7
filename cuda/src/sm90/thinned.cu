// The kernels for key_ranges and dropout. They come in fewer shapes than the others.
#include "kernel.cuh"

namespace tilewise::cuda::sm90 {
namespace {

template <int kWidth, int kGroups, int kKeys, Scores kScores = Scores::kPlain, Tiles kTiles = Tiles::kRegular>
using Ranged = Shape<kWidth, kGroups, kKeys, kScores, kTiles, Thinning::kRanges>;

template <int kWidth, int kGroups, int kKeys, Scores kScores>
using Dropping = Shape<kWidth, kGroups, kKeys, kScores, Tiles::kRegular, Thinning::kDropout>;

template <class T>
const std::vector<Variant>& list() {
  static const std::vector<Variant> all{
      variant<T, Ranged<64, 3, 128>>(535),
      variant<T, Ranged<64, 4, 64>>(520),
      variant<T, Ranged<128, 3, 80>>(710),
      variant<T, Ranged<192, 2, 96>>(720),
      variant<T, Ranged<256, 2, 64>>(710),
      variant<T, Ranged<256, 2, 64, Scores::kChanged>>(550),
      variant<T, Ranged<64, 4, 64, Scores::kLoaded>>(410),
      variant<T, Ranged<128, 2, 128, Scores::kLoaded>>(480),
      variant<T, Ranged<kWidestRangedList, 2, 128, Scores::kChanged, Tiles::kListed>>(680),
      variant<T, Dropping<64, 2, 64, Scores::kChanged>>(200),
      variant<T, Dropping<64, 4, 64, Scores::kChanged>>(245),
      variant<T, Dropping<128, 3, 80, Scores::kChanged>>(445),
      variant<T, Dropping<64, 4, 64, Scores::kLoaded>>(220),
      variant<T, Dropping<128, 2, 128, Scores::kLoaded>>(375)};
  return all;
}

}  // namespace

const std::vector<Variant>& thinned_variants(tilewise_dtype dtype) {
  if (dtype == TILEWISE_FLOAT16) return list<Half>();
  if (dtype == TILEWISE_BFLOAT16) return list<BFloat16>();
  throw UnhandledFormat{dtype};
}

}  // namespace tilewise::cuda::sm90
