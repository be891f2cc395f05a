"""Whether opforge.torch or opforge.jax is to take a call over, asked without importing torch or JAX."""

import sys
from collections.abc import Mapping
from typing import Any


def is_jax_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_for_jax(args: tuple[Any, ...], keywords: Mapping[str, Any]) -> bool:
    """Whether a call's results are to be JAX's: its first array is, or JAX is tracing one of them."""
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    if args and isinstance(args[0], jax.Array):
        return True
    arrays = [value for value in (*args, *keywords.values()) if getattr(value, "shape", None) is not None]
    return any(isinstance(array, jax.core.Tracer) for array in arrays) or any(map(is_jax_array, arrays[:1]))


def dynamo_is_tracing() -> bool:
    """True only as torch.compile reads this code, and never when it runs."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def torch_is_exporting() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_exporting()
