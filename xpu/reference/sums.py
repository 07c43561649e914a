"""Sums of floats, in the one order that every device follows."""

import numpy as np

from xpu.core.dtypes import Values
from xpu.reference.floats import float32


@np.errstate(all="ignore")
def pairwise_sum(terms: Values) -> Values:
    """Along the last axis, in float32: neighbours are added in pairs, then those sums, and so on.

    One that has no partner goes on as it is. So the order depends on the indices alone.
    """
    sums = float32(terms)
    if not sums.shape[-1]:
        return np.zeros(sums.shape[:-1], np.float32)
    while (length := sums.shape[-1]) > 1:
        pairs = sums[..., 0 : length - 1 : 2] + sums[..., 1::2]
        sums = np.concatenate([pairs, sums[..., length - length % 2 :]], axis=-1)
    return sums[..., 0]
