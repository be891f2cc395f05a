#ifndef OPFORGE_STAGE_TOTAL
#define OPFORGE_STAGE_TOTAL

namespace opforge {

// A weight of 0 skips its element, which may never have been written. So does a weight that was not loaded.
template <class Sum, class Value>
OPFORGE_INLINE Sum add_weighted(Sum sum, Value value, float weight) {
  return weight == 0 ? sum : multiply_add(Sum(weight), Sum(value), sum);
}

}  // namespace opforge
#endif
