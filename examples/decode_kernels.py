"""The Triton kernels of decode_step.py: split-K GEMMs for one row and for a few, and attention for one new token.

From sm_90 all are launched with pdl, so they may start while several earlier kernels still run, and torch's allocator
may have given them memory that those still use. Hence one rule: every block waits, and before that it stores nothing,
and loads only weights, which no kernel writes. Anything else it only prefetches to L2, which cannot go stale.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from cuda.bindings import driver
from llama import Cache
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

PDL = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
THREADS = tl.constexpr(128)  # Triton's default of four warps.
PREFERRED_CARVEOUT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
LARGEST_BATCH = 64  # Beyond it a GEMM is no longer a stream of weights, and is left to cuBLAS.


@triton.jit
def prefetch(start, runs, stride, length):
    """Asks L2 for runs of `length` 16-bit elements, in whole 16 bytes. `runs` divides THREADS."""
    thread = tl.arange(0, THREADS)
    spacing = THREADS // runs  # A warp issues these one lane at a time, so each warp gets its share.
    addresses = start + thread // spacing * stride
    sizes = tl.where(thread % spacing == 0, 2 * length, 0)
    code: tl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    tl.inline_asm_elementwise(code, "=r,l,r", [addresses, sizes], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["m", "release_at", "prefetch_length", "prefetch_every"])
def split_k_kernel(
    x, weight, out, m, n, k, depth, release_at, prefetch_length, prefetch_every,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first_column = tl.program_id(0) * TILE_N
    partition = tl.program_id(1)
    x += partition * depth
    weight += first_column * k + partition * depth

    if PDL:
        prefetch(weight, TILE_N // prefetch_every, prefetch_every * k, prefetch_length)
        gdc_wait()

    # The weights are the left operand, since Hopper's matrix instruction wants 64 rows there, and only 8 on the right.
    rows = tl.arange(0, TILE_M)[None, :]
    columns = tl.arange(0, TILE_N)[:, None]
    along_k = tl.arange(0, TILE_K)
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for start in range(0, depth, TILE_K):
        weights = tl.load(weight + columns * k + (start + along_k)[None, :])
        inputs = tl.load(x + rows * k + (start + along_k)[:, None], mask=rows < m, other=0.0)
        total = tl.dot(weights, inputs, total)
        if PDL and start == release_at:
            gdc_launch_dependents()
    tl.store(out + (partition * m + rows) * n + first_column + columns, total, mask=rows < m)


class Tile(NamedTuple):
    n: int
    k: int
    stages: int


# Up to 16 rows, a multiprocessor holds two to four blocks of each.
TILES = (Tile(64, 128, 4), Tile(64, 64, 5))


class SplitK(NamedTuple):
    """A way to run x @ weight.T. It gives f32 partitions, or with a single one the product itself."""

    tile: Tile
    partitions: int
    # The next kernels may start when this much of the weights is left. Any sooner, and what they prefetch is pushed out
    # of L2 again.
    release_mb: int = 16
    prefetch_mb: int = 8
    # Prefetching every second row, twice as far, keeps the memory busy while the loop reads what L2 holds.
    prefetch_every: int = 1

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        m = len(x)
        n, k = weight.shape
        tile = self.tile
        depth = k // self.partitions
        grid = (n // tile.n, self.partitions)
        out = x.new_empty(m, n) if self.partitions == 1 else x.new_empty(self.partitions, m, n, dtype=torch.float32)

        steps_left = triton.cdiv(self.release_mb << 20, n * self.partitions * tile.k * weight.itemsize)
        release_at = max(0, depth - steps_left * tile.k)
        prefetched_runs = n * self.partitions // self.prefetch_every
        prefetch_length = min(depth, (self.prefetch_mb << 20) // weight.itemsize // prefetched_runs // 64 * 64)
        split_k_kernel[grid](
            x, weight, out, m, n, k, depth, release_at, prefetch_length, self.prefetch_every,
            TILE_M=max(16, triton.next_power_of_2(m)), TILE_N=tile.n, TILE_K=tile.k, PDL=PDL,
            num_stages=tile.stages, launch_pdl=PDL,
        )  # fmt: skip
        return out

    def variations(self) -> list["SplitK"]:
        """Other releases and prefetches. On an H200, no GEMM gains from prefetching more than 16 MB."""
        timings = ((16, 8, 1), (4, 8, 1), (16, 4, 1), (4, 4, 1), (16, 16, 2))
        return [SplitK(self.tile, self.partitions, *timing) for timing in timings]

    def __str__(self) -> str:
        n, k, stages = self.tile
        timing = f"release {self.release_mb} MB, prefetch {self.prefetch_mb} MB/{self.prefetch_every}"
        return f"{n}x{k}x{stages} in {self.partitions}, {timing}"


@triton.jit
def wait_for(values):
    """Holds back all later loads until these 16-bit values have come. Only a branch on them binds the compiler."""
    code: tl.constexpr = "{ .reg .pred p; setp.eq.b32 p, $1, -1; @p nanosleep.u32 0; }"
    tl.inline_asm_elementwise(code, "=r,r", [values], values.dtype, is_pure=False, pack=2)


@triton.jit(do_not_specialize=["paced_blocks"])
def one_row_kernel(
    x, weight, out, n, k, paced_blocks,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, CARVEOUT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A block holds all of its weights in registers, so they stream in while the kernels before it still run."""
    if PDL:
        gdc_launch_dependents()
    block = tl.program_id(0)
    partitions = k // TILE_K
    partition = block % partitions
    first_column = block // partitions * TILE_N
    along_k = partition * TILE_K + tl.arange(0, TILE_K)[None, :]

    quarters = ()
    for quarter in tl.static_range(4):
        columns = first_column + 4 * tl.arange(0, TILE_N // 4)[:, None] + quarter
        weights = tl.load(weight + columns * k + along_k, eviction_policy="evict_first")
        if quarter < 3 and block < paced_blocks:
            wait_for(weights)
        quarters += (weights,)

    if PDL:
        gdc_wait()
    inputs = tl.load(x + along_k).to(tl.float32)
    weights = tl.join(tl.join(quarters[0], quarters[2]), tl.join(quarters[1], quarters[3]))
    products = tl.sum(weights.to(tl.float32) * inputs[:, :, None, None], 1)
    tl.store(out + partition * n + first_column + tl.arange(0, TILE_N), products.reshape(TILE_N))


class OneRow(NamedTuple):
    """As SplitK, for an x of one row."""

    tile_n: int
    tile_k: int
    # The blocks that hold this much of the weights start early, and load a quarter at a time. All at once, they would
    # fill the memory's queues, and each load of the norm or the attention before them would take microseconds.
    paced_mb: int = 16
    # The percentage of L1 that is shared memory, or -1 for the least. Attention needs much, and cannot start on a
    # multiprocessor that is busy with less.
    carveout: int = 72

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        n, k = weight.shape
        partitions = k // self.tile_k
        out = x.new_empty(1, n) if partitions == 1 else x.new_empty(partitions, 1, n, dtype=torch.float32)
        paced_blocks = (self.paced_mb << 20) // (self.tile_n * self.tile_k * weight.itemsize)
        # CARVEOUT only gives each setting a function of its own.
        kernel = one_row_kernel[(n // self.tile_n * partitions,)](
            x, weight, out, n, k, paced_blocks,
            TILE_N=self.tile_n, TILE_K=self.tile_k, CARVEOUT=self.carveout, PDL=PDL, launch_pdl=PDL,
        )  # fmt: skip
        driver.cuFuncSetAttribute(kernel.function, PREFERRED_CARVEOUT, self.carveout)
        return out

    def variations(self) -> list["OneRow"]:
        return [self._replace(paced_mb=megabytes) for megabytes in (0, 8, 16, 32, 1024)]

    def __str__(self) -> str:
        return f"one row, {self.tile_n}x{self.tile_k}, paced {self.paced_mb} MB, carveout {self.carveout}"


def one_row_choices(n: int, k: int) -> list[OneRow]:
    """Tiles of 16 or 32 KB that divide the weights into at most 8 partitions."""
    tiles = [(4, 2048), (8, 2048), (4, 4096), (32, 256)]
    fitting = [(tile_n, tile_k) for tile_n, tile_k in tiles if n % tile_n == k % tile_k == 0 and k <= 8 * tile_k]
    return [OneRow(*tile, carveout=carveout) for tile in fitting[:3] for carveout in (72, -1)]


def split_k_choices(m: int, n: int, k: int) -> list[SplitK | OneRow]:
    """Each tile that divides the weights, with the splits that give one to four blocks to a multiprocessor.

    Those for one row come first, and then those with the most blocks.
    """
    if m > LARGEST_BATCH:
        return []
    choices: list[SplitK | OneRow] = [*one_row_choices(n, k)] if m == 1 else []
    for tile in TILES:
        if n % tile.n:
            continue
        splits = [count for count in (1, 2, 4, 8, 16) if k % (count * tile.k) == 0]
        filling = [count for count in splits if 96 <= n // tile.n * count <= 512]
        nearest = splits[:1] if n // tile.n > 512 else splits[-1:]
        choices += [SplitK(tile, count) for count in reversed(filling or nearest)]
    return choices


@triton.jit
def rotated(head, rotation, mask, SIZE: tl.constexpr):
    d = tl.arange(0, SIZE)[None, :]
    own = tl.load(head + d, mask=mask, other=0.0)
    opposite = tl.load(head + (d + SIZE // 2) % SIZE, mask=mask, other=0.0)
    return (own * tl.load(rotation + d) + opposite * tl.load(rotation + SIZE + d)).to(own.dtype)


@triton.jit
def attention_kernel(
    qkv, keys, values, rotation, out, context,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
    PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A block takes one sequence's KV head, and the GROUP query heads that share it."""
    block = tl.program_id(0)
    head = block % KV_HEADS
    qkv += block // KV_HEADS * (GROUP + 2) * KV_HEADS * SIZE
    keys += block.to(tl.int64) * context * SIZE
    values += block.to(tl.int64) * context * SIZE

    if PDL:
        if PREFETCH:
            quarter = context * SIZE // 4
            prefetch(keys, 4, quarter, quarter)
            prefetch(values, 4, quarter, quarter)
        gdc_wait()
        gdc_launch_dependents()

    d = tl.arange(0, SIZE)[None, :]
    group = tl.arange(0, 16)[:, None]  # Padded to the least that tl.dot takes.
    queries = rotated(qkv + (head * GROUP + group) * SIZE, rotation, group < GROUP, SIZE)
    new_key = rotated(qkv + (GROUP * KV_HEADS + head) * SIZE, rotation, True, SIZE)
    new_value = tl.load(qkv + ((GROUP + 1) * KV_HEADS + head) * SIZE + d)
    last = context - 1
    tl.store(keys + last * SIZE + d, new_key)
    tl.store(values + last * SIZE + d, new_value)

    # A running softmax. It starts from the new token, which so need not be read back.
    scale: tl.constexpr = SIZE**-0.5
    largest = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scale
    total = tl.full((16,), 1.0, tl.float32)
    mixed = tl.broadcast_to(new_value.to(tl.float32), (16, SIZE))
    for start in range(0, last, TILE):
        slots = start + tl.arange(0, TILE)
        old_keys = tl.load(keys + slots[:, None] * SIZE + d, mask=slots[:, None] < last, other=0.0)
        old_values = tl.load(values + slots[:, None] * SIZE + d, mask=slots[:, None] < last, other=0.0)
        scores = tl.where(slots[None, :] < last, tl.dot(queries, old_keys.T) * scale, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        fade = tl.exp(largest - new_largest)
        shares = tl.exp(scores - new_largest[:, None])
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(old_values.dtype), old_values, mixed * fade[:, None])
        largest = new_largest
    tl.store(out + (block * GROUP + group) * SIZE + d, mixed / total[:, None], mask=group < GROUP)


def attend(qkv: Tensor, cache: Cache) -> Tensor:
    """llama.attend in one launch."""
    batch, kv_heads, context, size = cache.keys.shape
    group = qkv.shape[1] // (kv_heads * size) - 2
    blocks = batch * kv_heads
    out = qkv.new_empty(batch, kv_heads * group * size)
    # A few blocks need many bytes in flight each. Many need to share a multiprocessor.
    tile = 128 if blocks <= 128 and PDL else 64
    attention_kernel[(blocks,)](
        qkv, *cache, out, context,
        KV_HEADS=kv_heads, GROUP=group, SIZE=size, TILE=tile, PREFETCH=blocks <= 32, PDL=PDL,
        num_stages=3, launch_pdl=PDL,
    )  # fmt: skip
    return out
