"""torch's own samples for its reductions, from its OpInfo database, in every type that we take."""

import pytest

import opforge
from opforge.manifest import loader
from opforge.manifest.operation import definition_of, named_configuration
from opforge.profiler.check import Selection

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

OPERATORS = {name: name for name in ("sum", "prod", "mean", "argmax", "argmin", "all", "any")}
OPERATORS |= {"amax": "max", "amin": "min"}
# The samples vary the axes and layouts, which every configuration takes alike; this one is the quickest to compile.
CONFIGURATION = "rows_l1_v1_d4_r1"


def default_operations(operator):
    """By the type of x."""
    operations = reversed(opforge.find(f"axis_reduce_{operator}_"))
    return {getattr(torch, definition_of(op).formula.input.dtype.name): op for op in operations}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OPERATORS)
def test_torchs_samples(device, name):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [each for each in op_db if each.name == name and not each.variant_test_name]
    operations, tried = default_operations(OPERATORS[name]), 0
    selections = [Selection(definition_of(op), [named_configuration(op, CONFIGURATION)]) for op in operations.values()]
    loader.load(device, [kernel for selection in selections for kernel in selection.kernels])
    for dtype in operations:
        for sample in info.sample_inputs("cpu", dtype):
            keywords = dict(zip(("dim", "keepdim"), sample.args, strict=False)) | sample.kwargs
            x, axis, keepdims = sample.input, keywords.get("dim"), keywords.get("keepdim", False)
            # torch rounds a 16-bit product at every step, and gives sums and products of s32 in s64.
            expected = info(x.double() if dtype.is_floating_point else x, *sample.args, **sample.kwargs)
            x = x if device.is_host else x.cuda()
            got = opforge.reduce(x, OPERATORS[name], axis, keepdims=keepdims, config=CONFIGURATION).cpu()
            torch.testing.assert_close(got, expected.to(got.dtype), equal_nan=True, msg=str(sample))
            tried += 1
    assert tried >= 10 * len(operations)
