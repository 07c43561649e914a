"""rms_norm and layer_norm."""

from __future__ import annotations

import numpy as np

from xpu.core.dtypes import Values
from xpu.reference.floats import float32
from xpu.reference.sums import pairwise_sum


def _mean(x: Values) -> Values:
    return float32(pairwise_sum(x)[..., None] / np.float32(x.shape[-1]))


@np.errstate(all="ignore")
def normed(x: Values, centres: bool, weight: Values, bias: Values | None, eps: Values) -> Values:
    x = float32(x) - _mean(x) if centres else float32(x)
    y = x * (1 / np.sqrt(_mean(x * x) + float32(eps))) * float32(weight)
    return float32(y if bias is None else y + float32(bias))
