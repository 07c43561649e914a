"""cumsum: running sums with one answer."""

from typing import Any

from xpu import signatures
from xpu.reference.scans import running_sums
from xpu.runtime.call import Call
from xpu.runtime.device import Device
from xpu.runtime.replay import replayable
from xpu.walks import scans


@replayable
def cumsum(
    x: Any,
    axis: int = -1,
    *,
    where: Any = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """Inclusive running sums along an axis. Integers wrap, and floats are added in a fixed order.

    32- and 64-bit dtypes are kept, and float16 and bfloat16 give float32. Where the boolean array
    `where` is false, an element counts as +0. Result `i` depends on elements 0 to `i` alone.
    """
    x, axis, where, dtype = signatures.cumsum(x, axis, where)
    operands = {"x": x} if where is None else {"x": x, "where": where}
    with Call("cumsum", device, operands, out, floats=dtype.startswith("float")) as call:
        result = call.result(x.shape, dtype, x.axis_order())
        order = [*(d for d in range(x.ndim) if d != axis), axis]
        sums, terms = result.permuted(order), x.permuted(order)
        mask = where and where.broadcast_to(x.shape).permuted(order)
        if call.on_numpy:
            sums.assign(running_sums(terms.numpy(), mask and mask.numpy(), dtype))
        elif x.size:
            scans.scan(call, sums, terms, mask and mask.retyped("uint8"))
    return call.export(result)
