"""The machine code of the causal convolution and the gated delta rule."""

import numpy as np

import xpu
from tests.compiled import resources
from tests.support import needs
from tests.support.recording import kernels_of
from tests.support.recurrent import CONV, DELTA_RULE, conv_inputs, delta_inputs, tables
from xpu.signatures.recurrent import KERNEL_SIZES, KEY_DIMS

KNOWN_SPILLS = {("sm_80", 32): 8}  # in bytes, by the size of a key


def prefill_and_decode(device):
    """By default in the sizes of Qwen3.5."""
    calls = [
        (CONV, conv_inputs(2, 0, kernel_size=size))
        for size in ((KERNEL_SIZES[0], 4, KERNEL_SIZES[-1]) if needs.THOROUGH else (4,))
    ]
    calls += [
        (DELTA_RULE, delta_inputs(40, 0, size)) for size in (KEY_DIMS if needs.THOROUGH else (128,))
    ]
    for op, inputs in calls:
        states = xpu.asarray(np.zeros((2, op.num_floats(inputs)), np.float32), device=device)
        for batch in tables([2], [0], [0]), tables([1, 1], [0, 1], [0, 1]):
            op.function(**inputs, **batch, states=states)


@resources.on_each_gpu("sm_90", "gfx906")
def test_the_state_stays_in_registers(arch):
    kernels = kernels_of(arch, prefill_and_decode)
    assert {kernel.block for kernel in kernels if "delta" in kernel.file} == {64, 256}
    for kernel, size in resources.spills(arch, kernels).items():
        assert size <= KNOWN_SPILLS.get((arch, kernel.defines.get("KEY_DIM")), 0), kernel
