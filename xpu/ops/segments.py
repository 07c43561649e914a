"""segment_sum: what pooling needs. This op is private."""

from typing import Any

from xpu.kernels import segments as kernels
from xpu.reference import segments
from xpu.runtime.device import Device
from xpu.tracing.call import op
from xpu.tracing.trace import lower, result


@op(segments.segment_sum, name="layers")
def segment_sum(x: Any, starts: Any, ends: Any, *, device: Device | str | None = None) -> Any:
    """For each start and end, 0 plus the rows `x[start:end]`, one by one in float32.

    A bound outside `x` counts as its nearest end.
    """
    x, starts, ends = segments.signature(x, starts, ends)
    sums = result((starts.shape[0], x.shape[1]), "float32")
    lower(kernels.segment_sum, sums, x, starts, ends)
    return sums
