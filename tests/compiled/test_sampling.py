"""The machine code of the sampler, whose large groups leave each thread few registers."""

from tests.compiled import resources
from tests.support.recording import empty, kernels_of, private_ops
from xpu.ops.sampling import sample
from xpu.signatures.sampling import SAMPLING_ROW_WORDS


@resources.on_each_gpu("sm_90", "gfx1100")
def test_the_sampler_stays_in_registers(arch):
    kernels = [k for k in kernels_of(arch, private_ops) if k.file.startswith("ops/sample/")]
    assert len(kernels) == 2
    assert resources.spills(arch, kernels) == {}


@resources.on_each_gpu("sm_90")
def test_the_first_pass_over_large_vocabularies_stays_in_registers(arch):
    def work(device):
        params, ids = (
            empty(device, (64, SAMPLING_ROW_WORDS), "int32"),
            empty(device, (64,), "int32"),
        )
        for vocab_size in 128256, 151936, 262208:
            sample(empty(device, (64, vocab_size), "float32"), params, ids, ids, top_logprobs=0)

    kernels = [kernel for kernel in kernels_of(arch, work) if kernel.file == "ops/softmax.c"]
    assert resources.spills(arch, kernels) == {}
