"""Whether a call is to go into torch's graph, asked without importing torch. opforge.torch then takes it over."""

import sys


def dynamo_is_tracing() -> bool:
    """True only as torch.compile reads this code, and never when it runs."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def torch_is_exporting() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_exporting()
