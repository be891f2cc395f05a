/* Two arrays share a byte if the distance between their far ends is a sum of whole steps along their axes.
 * The search is exponential at worst. Past this much work they count as overlapping, as in Python. */
#define MOST_OVERLAP_WORK 100000
#define MOST_STEPS (2 * OPFORGE_MOST_RANK + 2)

struct steps {
  int count;
  int64_t bytes[MOST_STEPS], most[MOST_STEPS]; /* From the longest. */
  int64_t work;
};

static void add_step(struct steps* steps, int64_t bytes, int64_t most) {
  if (!bytes || most <= 0) return;
  int place = 0;
  while (place < steps->count && steps->bytes[place] > bytes) ++place;
  if (place == steps->count || steps->bytes[place] != bytes) {
    for (int i = steps->count++; i > place; --i) {
      steps->bytes[i] = steps->bytes[i - 1];
      steps->most[i] = steps->most[i - 1];
    }
    steps->bytes[place] = bytes;
    steps->most[place] = 0;
  }
  steps->most[place] += most;
}

static void add_steps_of(struct steps* steps, const opforge_tensor* array, int element_bytes) {
  add_step(steps, 1, element_bytes - 1);
  for (int axis = 0; axis < array->rank; ++axis) {
    if (array->shape[axis] > 1) add_step(steps, magnitude(array->strides[axis]) * element_bytes, array->shape[axis] - 1);
  }
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static int can_reach(struct steps* steps, int first, int64_t distance) {
  if (first == steps->count) return distance == 0;
  const int64_t bytes = steps->bytes[first];
  int64_t later = 0, divisor = bytes;
  for (int i = first + 1; i < steps->count; ++i) {
    later += steps->bytes[i] * steps->most[i];
    if (steps->bytes[i] > 1) divisor = common_divisor(divisor, steps->bytes[i]);
  }
  const int64_t single_bytes = steps->bytes[steps->count - 1] == 1 ? steps->most[steps->count - 1] : 0;
  if (distance % divisor > single_bytes) return 0;
  const int64_t fewest = distance > later ? (distance - later + bytes - 1) / bytes : 0;
  for (int64_t taken = fewest; taken <= steps->most[first] && taken * bytes <= distance; ++taken) {
    if (++steps->work > MOST_OVERLAP_WORK || can_reach(steps, first + 1, distance - taken * bytes)) return 1;
  }
  return 0;
}

static int share_memory(const struct call* call, int a, int b) {
  if (call->lows[a] >= call->highs[b] || call->lows[b] >= call->highs[a]) return 0;
  struct steps steps;
  memset(&steps, 0, sizeof(steps));
  add_steps_of(&steps, call->arrays[a], type_sizes[call->types[a]]);
  add_steps_of(&steps, call->arrays[b], type_sizes[call->types[b]]);
  return can_reach(&steps, 0, call->highs[b] - 1 - call->lows[a]);
}

static int are_one_array(const struct call* call, int a, int b) {
  const opforge_tensor *first = call->arrays[a], *second = call->arrays[b];
  if (first->data != second->data || first->rank != second->rank || call->types[a] != call->types[b]) return 0;
  for (int axis = 0; axis < first->rank; ++axis) {
    if (first->shape[axis] != second->shape[axis]) return 0;
    if (first->shape[axis] > 1 && first->strides[axis] != second->strides[axis]) return 0;
  }
  return 1;
}
