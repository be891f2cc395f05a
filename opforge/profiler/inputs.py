"""Seeded input data."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from opforge.errors import ArgumentError
from opforge.families.quantise import saturate
from opforge.generator.elements import E2M1, E8M0
from opforge.manifest.loader import core_count

_DEFAULTS = {
    "uniform": {"min": -4.0, "max": 4.0},
    "gaussian": {"mean": 0.0, "stddev": 4.0},
    "sequential": {"start": 0.0, "delta": 4.0},
    "identity": {},
}
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Distribution:
    kind: str = "uniform"
    settings: dict[str, float] = field(default_factory=_DEFAULTS["uniform"].copy)

    @staticmethod
    def parse(text: str) -> "Distribution":
        kind, *pairs = (part.strip().lower() for part in text.split(","))
        if kind not in _DEFAULTS:
            raise ArgumentError(f"{kind!r} is not a distribution; use {', '.join(_DEFAULTS)}")
        settings, keys = dict(_DEFAULTS[kind]), [*_DEFAULTS[kind], "scale"]
        for pair in pairs:
            key, _, value = ("scale:0" if pair == "integer" else pair).partition(":")
            try:
                settings[key] = float(value)
            except ValueError:
                settings[key] = math.nan
            if key not in keys or not math.isfinite(settings[key]):
                raise ArgumentError(
                    f"{pair!r} is not a setting of {kind}; use {', '.join(f'{k}:NUMBER' for k in keys)}"
                )
        if settings.get("min", 0) > settings.get("max", 0) or settings.get("stddev", 0) < 0:
            raise ArgumentError(f"{text!r} has a min above its max, or a negative stddev")
        if settings.get("scale", 0) > 64:
            raise ArgumentError(f"{text!r} keeps more than 64 fraction bits")
        return Distribution(kind, settings)

    def fill(self, flat: np.ndarray, array: np.ndarray, seed: tuple[int, ...]) -> None:
        """Fills `flat`, the memory of which `array` is a view."""
        if self.kind == "identity":
            flat[:] = 0
            matrices = np.atleast_2d(array)
            diagonal = np.arange(min(matrices.shape[-2:]))
            matrices[..., diagonal, diagonal] = 1
        else:
            self._fill_with_draws(flat, seed)

    def _fill_with_draws(self, flat: np.ndarray, seed: tuple[int, ...]) -> None:
        """In chunks that are seeded one by one, so that memory stays small and any number of threads agree."""
        flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
        precision = np.float64 if flat.itemsize == 8 else np.float32
        packed = E2M1.packed if flat.dtype == E2M1.dtype else 1

        def fill_chunk(start: int) -> None:
            chunk = flat[start : start + _CHUNK]
            with np.errstate(all="ignore"):
                rng = np.random.default_rng([*seed, start])
                chunk[:] = _fit(self._draw(rng, start * packed, chunk.size * packed, precision), flat.dtype)

        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(fill_chunk, range(0, flat.size, _CHUNK)))

    def _draw(self, rng: np.random.Generator, start: int, count: int, precision: type[np.floating]) -> np.ndarray:
        settings = self.settings
        if self.kind == "uniform":
            values = rng.random(count, precision) * (settings["max"] - settings["min"]) + settings["min"]
        elif self.kind == "gaussian":
            values = rng.standard_normal(count, precision) * settings["stddev"] + settings["mean"]
        else:
            values = np.arange(start, start + count) * settings["delta"] + settings["start"]
        if settings.get("scale", -1) >= 0:
            steps = 2.0 ** int(settings["scale"])
            values = np.rint(values * steps) / steps
        return values


def _fit(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Ready to be assigned to an array of this type."""
    if dtype == E2M1.dtype:
        return saturate(values, E2M1)
    if dtype == E8M0.dtype:  # It has neither a sign nor a zero.
        return np.where(values == 0, 1, abs(values))
    if dtype.kind == "b":
        return values > 0
    return np.rint(values) if dtype.kind == "i" else values
