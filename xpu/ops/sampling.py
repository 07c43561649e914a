"""sample: the next token of each sequence. This op is private."""

from xpu.core.types import ArrayLike, ArrayT, Operand, Out
from xpu.kernels.sampling import Sample
from xpu.ops.define import DeviceLike, as_array, emit, op, result
from xpu.reference import sampling as reference
from xpu.signatures.sampling import check_sample


@op(reference.sample)
def sample(
    logits: Operand[ArrayT],
    params: ArrayLike,
    last_tokens: ArrayLike,
    extras: ArrayLike,
    *,
    top_logprobs: int,
    out: Out[ArrayT] = None,
    device: DeviceLike = None,
) -> ArrayT:
    """Picks a token from each row of float32 `logits`, as docs/sampling.md states.

    `params` has the int32 words of a SAMPLING_ROW for each row, which says what the row reads in
    `extras`. `last_tokens` has the token before each new one. It is apart from the rest so that a
    step can be prepared while that token is still on the device.

    The result is int32 `(rows, 2 + 2 * top_logprobs)`. A row has the token, its logprob's bits, the
    `top_logprobs` best ids, and then their logprobs' bits. Slots that a row does not ask for have
    the id -1 and a NaN. So has the token if the row's largest logit is not finite.
    """
    checked = check_sample(logits, params, last_tokens, extras, top_logprobs)
    results = result((checked.logits.shape[0], 2 + 2 * checked.top_logprobs), "int32", out=out)
    emit(Sample(results, *checked))
    return as_array(results)
