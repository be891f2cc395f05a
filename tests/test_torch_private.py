"""The private names of torch that opforge uses: that they are there, and that it is right without them."""

from operator import attrgetter

import pytest

torch = pytest.importorskip("torch")

WITHOUT_THEM = """
import sys, types, pytest, torch, torch._dynamo
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

# torch needs them itself, so they are missing only as opforge looks for them.
public = types.ModuleType("torch")
vars(public).update({name: value for name, value in vars(torch).items() if name[0] != "_"})
import opforge.runtime.libraries
level = forward_ad._current_level
sys.modules["torch"] = public
del forward_ad._current_level
from opforge.runtime.libraries import torch_private
sys.modules["torch"], forward_ad._current_level = torch, level
assert torch_private.increment_version is torch.autograd.graph.increment_version
assert torch_private.tensor_guard([], [], []) is None

w, out = torch.ones(2, 8, device=sys.argv[1]), torch.ones(8, device=sys.argv[1])
call = lambda w: opforge.split_k_reduce(w, out=out)
assert (call(w) == 2).all() and (call(w) == 2).all() and out._version == 2
with forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
    call(forward_ad.make_dual(w, w))
for trace in (lambda: make_fx(call)(w), lambda: torch.jit.trace(call, w)):
    with pytest.raises(TypeError, match="being traced"):
        trace()
assert (torch.compile(lambda w: opforge.split_k_reduce(call(w)[None], stream=0) + 1, backend="eager")(w) == 3).all()
"""


def test_each_is_there():
    import opforge.torch  # noqa: F401
    from opforge.runtime.libraries.torch_private import PRIVATE_NAMES

    for name in PRIVATE_NAMES:
        if torch.cuda.is_available() or "cuda" not in name:
            assert attrgetter(name)(torch) is not None


@pytest.mark.exhaustive
def test_calls_are_right_without_them(device, python):
    python("-c", WITHOUT_THEM, "cpu" if device.is_host else "cuda")
