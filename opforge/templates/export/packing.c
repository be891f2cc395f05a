/* What plans write with. Each value goes into the latest launch's arguments, with its low byte first. */
static inline void allow_in_place(struct call* call, int a, int b) { call->in_place[a][b] = call->in_place[b][a] = 1; }

static inline void add_launch(struct call* call, int kernel, int waits, unsigned cluster, int64_t grid_x, int64_t grid_y,
                              int64_t grid_z, int64_t block_x, int64_t block_y, int64_t block_z, int64_t shared_bytes) {
  const int64_t geometry[7] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes};
  struct launch* const launch = &call->launches[call->launch_count++];
  launch->kernel = kernel;
  launch->waits = waits;
  launch->cluster = cluster;
  for (int i = 0; i < 7; ++i) {
    call->fits &= geometry[i] >= 0 && geometry[i] <= INT32_MAX;
    launch->geometry[i] = (unsigned)geometry[i];
  }
  memset(launch->arguments, 0, sizeof(launch->arguments));
}

static inline void put_bits(struct call* call, size_t offset, size_t size, uint64_t bits) {
  memcpy((char*)call->launches[call->launch_count - 1].arguments + offset, &bits, size);
}

static inline void put_pointer(struct call* call, size_t offset, const void* pointer) {
  put_bits(call, offset, 8, (uintptr_t)pointer);
}

static inline void put_signed(struct call* call, size_t offset, size_t size, int64_t value) {
  call->fits &= size == 8 || (value < 0 ? -(value + 1) : value) >> (8 * size - 1) == 0;
  put_bits(call, offset, size, (uint64_t)value);
}

static inline void put_unsigned(struct call* call, size_t offset, size_t size, int64_t value) {
  call->fits &= size == 8 || (uint64_t)value >> (8 * size) == 0;
  put_bits(call, offset, size, (uint64_t)value);
}

static inline void put_f64(struct call* call, size_t offset, double value) { put_bits(call, offset, 8, bits_of(value)); }

static inline uint32_t f32_bits(struct call* call, double value) {
  const float narrow = is_within(value, FLT_MAX) ? (float)value : (float)outgrown(call);
  uint32_t bits;
  memcpy(&bits, &narrow, sizeof(bits));
  return bits;
}

static inline void put_f32(struct call* call, size_t offset, double value) {
  put_bits(call, offset, 4, f32_bits(call, as_f32(value)));
}

static inline void put_bf16(struct call* call, size_t offset, double value) {
  put_bits(call, offset, 2, f32_bits(call, as_bf16(value)) >> 16);
}

static inline void put_f16(struct call* call, size_t offset, double value) {
  const double size = as_f16(signbit(value) ? -value : value);
  uint64_t bits = isnan(value) ? 0x7e00 : 0x7c00;
  call->fits &= is_within(size, 65504);
  if (size < 1.0 / (1 << 14)) {
    bits = (uint64_t)(size * (1 << 24));
  } else if (size <= 65504) {
    bits = (bits_of(size) >> 42) - ((1023 - 15) << 10);
  }
  put_bits(call, offset, 2, bits | (signbit(value) ? 0x8000 : 0));
}
