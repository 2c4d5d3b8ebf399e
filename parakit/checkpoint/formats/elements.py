"""Raw elements as numbers: how far two arrays differ, and casts that refuse to overflow."""

from __future__ import annotations

import numpy as np

from parakit.errors import CheckpointError

_IN_NUMPY = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_IN_NUMPY |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def is_float(dtype: str) -> bool:
    """Whether each element is one real floating-point number."""
    return dtype.startswith(("float", "bfloat")) and not dtype.endswith("_x2")


def as_numbers(raw: np.ndarray, dtype: str) -> np.ndarray:
    """A flat array with exactly these values. Packed elements stay as their bits."""
    raw = raw.reshape(-1)
    if dtype == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype == "complex32":
        return raw.view(np.float16).astype(np.float32).view(np.complex64)
    if dtype in _IN_NUMPY:
        return raw.view(dtype)
    if is_float(dtype):
        from parakit.checkpoint.io.memory import as_tensor

        return as_tensor(raw, dtype).float().numpy()
    return raw


class Tally:
    """The elements that differ beyond a tolerance, and the largest gaps between finite ones."""

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        self.differing, self.max_abs, self.max_rel = 0, 0.0, 0.0
        self._unmatched = 0

    def add(self, a: np.ndarray, b: np.ndarray) -> None:
        unequal = a != b
        if not unequal.any():
            return
        a, b = a[unequal], b[unequal]
        finite = np.isfinite(a) & np.isfinite(b)
        unmatched = int(np.count_nonzero(~finite & ~(np.isnan(a) & np.isnan(b))))
        a, b = a[finite], b[finite]
        with np.errstate(all="ignore"):
            gap, scale = _gap(a, b), np.abs(b.astype(np.result_type(b, np.float64)))
            self.differing += unmatched + int(np.count_nonzero(gap > self._atol + self._rtol * scale))
            self.max_abs = max(self.max_abs, float(gap.max(initial=0)))
            self.max_rel = max(self.max_rel, float((gap / scale).max(initial=0)))
        self._unmatched += unmatched

    def describe(self, total: int) -> str:
        if not self.differing:
            return "the values agree"
        gaps = f", by up to {self.max_abs:.3g} (relative {self.max_rel:.3g})" if self.max_abs else ""
        unmatched = f"; {self._unmatched:,} by NaN or infinity" if self._unmatched else ""
        return f"{self.differing:,} of {total:,} elements differ{gaps}{unmatched}"


def _gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu" and b.dtype.kind in "iu" and 8 in (a.itemsize, b.itemsize):
        if np.result_type(a, b).kind == "f":
            return np.abs(a.astype(object) - b.astype(object)).astype(np.float64)
        # As floats, large neighbours would be equal.
        return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64)
    wide = np.result_type(a, b, np.float64)
    return np.abs(a.astype(wide) - b.astype(wide))


def cast(raw: np.ndarray, source: str, target: str, name: str) -> np.ndarray:
    """Raw floating-point elements in another dtype, rounded as torch rounds them."""
    import torch

    from parakit.checkpoint.io.memory import as_raw, as_tensor

    values, dtype = as_tensor(raw, source), getattr(torch, target)
    values = values.float() if values.itemsize == 1 else values
    limit = torch.finfo(dtype).max
    if limit < torch.finfo(values.dtype).max:
        low, high = map(float, values.aminmax())
        if not -limit <= low <= high <= limit:
            largest = float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())
            if largest > limit:
                raise CheckpointError(
                    f"Cannot cast {name!r} to {target}: it holds {largest:.4g}, and the largest {target} is "
                    f"{limit:.4g}. Choose a wider dtype, or exclude this tensor."
                )
    return as_raw(values.to(dtype))
