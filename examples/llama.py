"""A Llama-shaped model with random weights, and one step of decoding in plain PyTorch, for decode_step.py."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

EPS = 1e-5
ROPE_BASE = 500_000


class Shape(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: int = 8
    context: int = 512  # The tokens that each sequence attends to, the new one last.


# With 8 layers of 32, or of 16, the vocabulary is cut alike, so that the head keeps its share of a step.
SHAPES = {
    "8b": Shape(width=4096, mlp_width=14336, heads=32, kv_heads=8, vocabulary=32768),
    "1b": Shape(width=2048, mlp_width=8192, heads=32, kv_heads=8, vocabulary=65536),
    "tiny": Shape(width=256, mlp_width=512, heads=4, kv_heads=2, vocabulary=512, layers=2, context=40),
}


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Cache(NamedTuple):
    keys: Tensor  # (batch, kv_heads, context, head_size)
    values: Tensor
    rotation: Tensor  # (2, head_size): RoPE's cosines and signed sines at the new token's position


class Model:
    """The weights in bf16, and a batch of sequences that each await their last token."""

    def __init__(self, shape: Shape, batch: int, device: str) -> None:
        generator = torch.Generator(device).manual_seed(0)
        head_size = shape.width // shape.heads

        def normal(*sizes: int, mean: float = 0, deviation: float = 1) -> Tensor:
            return torch.empty(sizes, dtype=torch.bfloat16, device=device).normal_(mean, deviation, generator=generator)

        def matrix(n: int, k: int) -> Tensor:
            return normal(n, k, deviation=k**-0.5)

        def norm_weight() -> Tensor:
            return normal(shape.width, mean=1, deviation=0.1)

        self.batch = batch
        self.embedding = normal(shape.vocabulary, shape.width)
        self.layers = [
            Layer(
                attention_norm=norm_weight(),
                qkv=matrix((shape.heads + 2 * shape.kv_heads) * head_size, shape.width),
                output=matrix(shape.width, shape.width),
                mlp_norm=norm_weight(),
                gate_up=matrix(2 * shape.mlp_width, shape.width),
                down=matrix(shape.width, shape.mlp_width),
            )
            for _ in range(shape.layers)
        ]
        self.final_norm = norm_weight()
        self.head = matrix(shape.vocabulary, shape.width)

        rotation = rope_rotation(shape.context - 1, head_size).to(device)
        cached = (batch, shape.kv_heads, shape.context, head_size)
        self.caches = [Cache(normal(*cached), normal(*cached), rotation) for _ in self.layers]
        self.tokens = torch.randint(shape.vocabulary, (batch,), generator=generator, device=device)

    @property
    def weight_bytes(self) -> int:
        """What a step reads of the weights, which leaves out the embedding."""
        return self.head.nbytes + sum(weight.nbytes for layer in self.layers for weight in layer)

    @property
    def cache_bytes(self) -> int:
        return sum(cache.keys.nbytes + cache.values.nbytes for cache in self.caches)


def rope_rotation(position: int, head_size: int) -> Tensor:
    angles = position * ROPE_BASE ** (-torch.arange(0, head_size, 2) / head_size)
    cosines = torch.cat([angles.cos(), angles.cos()])
    sines = torch.cat([-angles.sin(), angles.sin()])
    return torch.stack([cosines, sines])


def attend(qkv: Tensor, cache: Cache) -> Tensor:
    """RoPE, the write to the cache's last slot, and grouped-query attention."""
    batch, kv_heads, _, head_size = cache.keys.shape
    cosines, sines = cache.rotation

    def rotated(x: Tensor) -> Tensor:
        return (x * cosines + x.roll(head_size // 2, -1) * sines).to(x.dtype)

    heads = qkv.view(batch, -1, head_size)
    queries, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cache.keys[:, :, -1] = rotated(key)
    cache.values[:, :, -1] = value
    groups = rotated(queries).view(batch, kv_heads, -1, head_size)
    scores = groups.float() @ cache.keys.float().mT * head_size**-0.5
    return (scores.softmax(-1) @ cache.values.float()).to(qkv.dtype).view(batch, -1)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight.to(x.dtype))


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.to(x.dtype), EPS)


# The step is cut at attention alone. A compiler cannot fuse across that kernel, so it loses nothing by the cuts.
def before_attention(
    tokens: Tensor, embedding: Tensor, norm: Tensor, qkv: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    residual = functional.embedding(tokens, embedding).to(dtype)
    return linear(rms_norm(residual, norm), qkv), residual


def after_attention(
    attended: Tensor, residual: Tensor, layer: Layer, next_norm: Tensor, next_matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """Up to the next layer's queries, keys and values, or to the logits."""
    residual = residual + linear(attended, layer.output)
    gate, up = linear(rms_norm(residual, layer.mlp_norm), layer.gate_up).chunk(2, dim=-1)
    residual = residual + linear(functional.silu(gate) * up, layer.down)
    return linear(rms_norm(residual, next_norm), next_matrix), residual


def step(
    model: Model,
    attend: Callable[[Tensor, Cache], Tensor] = attend,
    before: Callable[..., tuple[Tensor, Tensor]] = before_attention,
    after: Callable[..., tuple[Tensor, Tensor]] = after_attention,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The logits of each sequence's next token, with activations of `dtype`."""
    first, *following = [(layer.attention_norm, layer.qkv) for layer in model.layers]
    following.append((model.final_norm, model.head))
    x, residual = before(model.tokens, model.embedding, *first, dtype)
    for layer, cache, (norm, matrix) in zip(model.layers, model.caches, following, strict=True):
        x, residual = after(attend(x, cache), residual, layer, norm, matrix)
    return x
