"""The check on an option that is on or off."""

from numbers import Integral
from typing import Any

import numpy as np

from opforge.errors import ArgumentTypeError


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_):
        raise ArgumentTypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)
