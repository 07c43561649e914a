"""The kernels that real models' windows, soft caps, sinks and long heads get on GPUs."""

from typing import NamedTuple

import pytest

from tests.compiled import resources
from tests.support.recording import SHARED_KB, empty, idle_device, launches_of
from xpu.ops.attention import packed_attention
from xpu.ops.kv_cache import paged_attention
from xpu.signatures.attention import page_bytes

STATIC_SMEM = 7 << 10  # no less than any of these kernels declares

# In bytes, for long packed sequences in a window. More registers would cost a third of the groups.
KNOWN_SPILLS = {"sm_100": 8, "sm_120": 8}


class Layer(NamedTuple):
    head_dim: int
    gqa_ratio: int
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    is_shared: bool = False


LAYERS = {
    "mistral": Layer(128, 4, window=4096),
    "gemma 3": Layer(256, 2, window=1024),
    "soft cap": Layer(128, 2, window=4096, softcap=50),
    "gpt-oss": Layer(64, 8, window=128, has_sinks=True),
    "gemma 4": Layer(512, 8),
    "gemma 4, shared": Layer(512, 16, is_shared=True),
}


def launches_of_layer(arch, layer, num_prefills=1, num_decodes=4, max_chunk=512):
    device, num_seqs = idle_device(arch), num_decodes + num_prefills
    num_tokens = num_decodes + max_chunk * num_prefills
    q = empty(device, (num_tokens, 2 * layer.gqa_ratio, layer.head_dim), "float32")
    k = None if layer.is_shared else q[:, :2]
    kv_cache = empty(device, (99, 2, page_bytes(layer.head_dim)), "uint8")
    tables = [empty(device, (size,), "int32") for size in (num_tokens, num_seqs + 1, 999, num_seqs)]
    options = {"num_decodes": num_decodes, "max_seqlen": 1 << 15, "reads_early": True}
    options |= {"max_chunk": max_chunk, "window": layer.window, "softcap": layer.softcap}
    if layer.has_sinks:
        options["sinks"] = empty(device, (q.shape[1],), "float32")
    arrays = q, k, k, kv_cache, *tables, empty(device, (layer.head_dim // 2,), "float32")
    return launches_of(device, lambda: paged_attention(*arrays, **options))


def every_kernel(arch):
    launches = [each for layer in LAYERS.values() for each in launches_of_layer(arch, layer)]
    device = idle_device(arch)
    options = {"window": 64, "frequencies": empty(device, (32,), "float32")}
    for max_seqlen in 128, 512, 8192:  # as in ModernBERT
        x = empty(device, (64 * max_seqlen, 12, 64), "bfloat16")
        arguments = x, x, x, empty(device, (65,), "int32"), max_seqlen
        launches += launches_of(device, lambda a=arguments: packed_attention(*a, **options))
    return list(dict.fromkeys(launch.function for launch in launches))


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_planner_leaves_room_for_static_shared_memory(arch):
    kernels = every_kernel(arch)
    assert max(kernel.smem_bytes for kernel in kernels) + STATIC_SMEM <= SHARED_KB[arch] << 10


@pytest.mark.parametrize(
    ("arch", "folder"),
    [("sm_75", "portable"), ("gfx942", "portable"), ("sm_89", "matrix"), ("sm_90", "matrix")],
)
def test_long_heads_use_matrix_units_where_a_block_fits(arch, folder):
    files = {launch.function.file for launch in launches_of_layer(arch, LAYERS["gemma 4"])}
    assert {f"attention/{folder}/pack.c", f"attention/{folder}/attend.c"} <= files


def test_decodes_in_a_short_window_are_one_launch():
    assert len(launches_of_layer("sm_90", LAYERS["gpt-oss"], num_prefills=0)) == 1


@pytest.mark.parametrize(("name", "reads_early"), [("gemma 4", 1), ("gemma 4, shared", 0)])
def test_a_shared_cache_is_not_read_early(name, reads_early):
    """The layer that writes it may still be running."""
    for launch in launches_of_layer("sm_90", LAYERS[name], num_prefills=0):
        assert launch.function.packing.unpack(launch.values)[-1] == reads_early


@pytest.mark.parametrize(
    "layer",
    [
        Layer(128, 4),
        *(
            pytest.param(layer, marks=pytest.mark.thorough)
            for layer in (Layer(128, 8), LAYERS["gemma 3"], LAYERS["gpt-oss"])
        ),
    ],
)
def test_short_chunks_on_hopper_need_no_schedule_and_fit_the_registers(layer):
    launches = launches_of_layer("sm_90", layer, num_decodes=0, max_chunk=16)
    kernels = [launch.function for launch in launches]
    files = [kernel.file.removeprefix("attention/matrix/") for kernel in kernels]
    assert files[:2] == ["append_chunks.c", "decode.c"]
    assert resources.spills("sm_90", kernels[:2]) == {}


@resources.on_each_gpu()
def test_each_fits_the_registers_and_the_shared_memory(arch):
    spills = resources.spills(arch, every_kernel(arch))
    assert sum(spills.values()) <= KNOWN_SPILLS.get(arch, 0), spills


@pytest.mark.parametrize(("arch", "name"), [("gfx1200", "soft cap"), ("sm_89", "gemma 4")])
def test_a_decode_fits_them(arch, name):
    launches = launches_of_layer(arch, LAYERS[name], num_prefills=0)
    assert resources.spills(arch, [launch.function for launch in launches]) == {}
