"""The kernels of a whole encoder and of a decoder's MLP, for GPUs that need not be here."""

import numpy as np
import pytest

import xpu
from tests.compiled import amd, nvidia
from tests.support import checkpoints, decoders, encoder_families, encoders
from tests.support.recording import empty, idle_device, kernels_of, launches_of


def kernels(arch, folder):
    folder = checkpoints.write(folder)
    return kernels_of(arch, lambda device: encoders.pooled(encoders.network(folder, device)))


def test_an_encoder_compiles_for_hopper_without_local_memory(tmp_path):
    sources = [kernel.source for kernel in kernels("sm_90", tmp_path)]
    assert set(nvidia.compile_all("sm_90", *sources)) == {0}


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["modernbert", "nomic_bert", "qwen3"])
def test_an_encoder_with_rope_compiles_for_hopper_without_local_memory(family, tmp_path):
    folder = encoder_families.write(tmp_path, family)
    found = kernels_of("sm_90", lambda device: encoders.pooled(encoders.network(folder, device)))
    assert set(nvidia.compile_all("sm_90", *(kernel.source for kernel in found))) == {0}


@pytest.mark.thorough
@pytest.mark.parametrize(("k", "file"), [(768, "stationary.c"), (3072, "gemm.c")])
def test_a_large_batchs_layers_compile_for_hopper_without_local_memory(k, file):
    def work(device):
        weight = xpu.Weight(np.ones((768, k), np.float32), device=device)
        x, residual = (empty(device, (1 << 15, length), "float16") for length in (k, 768))
        bias = empty(device, (768,), "float32")
        xpu.jit(lambda: xpu.add(xpu.linear(xpu.gelu(x), weight, bias), residual))()

    *_, gate, product = kernels_of("sm_90", work)
    assert product.file == f"gemm/hopper/{file}"
    assert nvidia.compile_all("sm_90", gate.source, product.source) == [0, 0]


def decoders_products(rows, bits=8, dtype="float32"):
    """The gemms of an MLP of Llama 3 8B's shape, and of its first linear alone."""
    device = idle_device("sm_90")
    gate_up, down = (
        xpu.Weight(empty(device, shape, "float32"), bits=bits, device=device)
        for shape in ((28672, 4096), (4096, 14336))
    )
    x, mlp = empty(device, (rows, 4096), dtype), xpu.jit(decoders.mlp)
    launches = launches_of(device, lambda: mlp(x, gate_up, down, xpu.silu))
    return [each.function for each in launches if each.function.file.startswith("gemm/")]


def test_hopper_gates_in_the_product_only_where_it_has_a_kernel():
    def gates(products):
        return ["GATE" in product.defines for product in products]

    assert gates(decoders_products(129)) == [True, False, False]
    for products in decoders_products(128), decoders_products(512, 4):
        assert not any(gates(products))
    assert not any(gates(decoders_products(512, dtype="bfloat16")))


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [256, 384, 512, 640, 768, 4224])
def test_a_decoders_products_compile_for_hopper_without_local_memory(rows):
    products = decoders_products(rows)
    assert {product.file for product in products} == {"gemm/hopper/many_rows.c"}
    assert nvidia.compile_all("sm_90", *(product.source for product in products)) == [0, 0, 0]


def test_a_layer_of_modernbert_is_a_few_launches(tmp_path):
    """Its norms and its gate are fused with quantizing, and its residual adds with the products."""
    device = idle_device("sm_90")
    network = encoders.network(encoder_families.write(tmp_path, "modernbert"), device)
    device.context.driver.launches.clear()
    encoders.pooled(network)
    assert len(device.context.driver.launches) <= 4 * 11 + 7


def test_pooling_compiles_for_amd_without_scratch(tmp_path):
    (kernel,) = (each for each in kernels("gfx906", tmp_path) if "segment" in each.file)
    assert amd.disassemble("gfx906", kernel.source)[1] == 0


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_a_batch_is_one_upload_and_a_few_launches_a_layer(family, tmp_path):
    device, uploads = idle_device("sm_90"), []
    network, driver = (
        encoders.network(checkpoints.write(tmp_path, family), device),
        device.context.driver,
    )
    driver.launches.clear()
    driver.upload = lambda *_: uploads.append(len(driver.launches))
    assert np.shape(encoders.pooled(network)) == (len(encoders.LENGTHS), checkpoints.WIDTH)
    assert uploads == [0]
    assert len(driver.launches) <= 2 * 10 + 8
