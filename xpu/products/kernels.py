"""Which kernel a placed product gets, and in what sizes."""

from xpu.products import hopper
from xpu.products.placement import Placer
from xpu.products.product import DEPTH, FEW_ROWS, B, Product, launch, pieces_in
from xpu.runtime.call import Call
from xpu.walks.layout import power_of_two_above

_GROUP = 256
_SLAB_RUN = 32
_PANEL = 64
_PACKED_BYTES = 512 << 10  # for each task: half of a small L2
_ROOM_BYTES = 64 << 20  # for all tasks together
_SMALLEST_TASK = 1 << 20  # products; fewer are not worth waking a core for
_TASKS_PER_CORE = 4


def run_lengths(call: Call) -> tuple[int, ...]:
    """The lengths of the runs whose best score a kernel can find."""
    if call.on_simd:
        return (_PANEL,)
    return hopper.RUNS if call.variant == "wgmma" else (_SLAB_RUN,)


def run(placer: Placer, product: Product) -> None:
    call, rows = placer.call, product.shape[1]
    if call.on_simd:
        _on_cpu(placer, product)
    elif product.gather or call.facts.max_group < _GROUP:
        _few_rows(call, product)
    elif call.variant == "wgmma":
        hopper.run(call, product)
    elif rows <= FEW_ROWS:
        _few_rows(call, product)
    else:
        _tiles(call, product)


def _visited(product: Product) -> int:
    return product.gather.listed * product.gather.run if product.gather else product.shape[2]


def _tile_count(product: Product, rows: int, columns: int) -> int:
    batches, height = product.shape[:2]
    return batches * pieces_in(height, rows) * pieces_in(_visited(product), columns)


def _few_rows(call: Call, product: Product) -> None:
    rows = min(power_of_two_above(product.shape[1]), FEW_ROWS)
    group = _GROUP if call.facts.max_group >= _GROUP else 64
    defines = {"TILE_ROWS": rows, "GROUP": group}
    launch(call, "few_rows.c", product, defines, _tile_count(product, rows, _SLAB_RUN), group)


def _tiles(call: Call, product: Product) -> None:
    """Large tiles where there are enough of them to fill the device."""
    is_large = product.shape[1] > 64 and 2 * _tile_count(product, 128, 128) > call.facts.units
    rows, columns = (128, 128) if is_large else (32, 64)
    defines = {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "MMA": int(call.variant == "mma")}
    launch(call, "tiles.c", product, defines, _tile_count(product, rows, columns), _GROUP)


def _on_cpu(placer: Placer, product: Product) -> None:
    call, (batches, rows, columns, depth) = placer.call, product.shape
    defines = {"VNNI": int(call.variant == "vnni"), "AVX2": int(call.variant == "avx2")}
    across = product.views[B].strides[DEPTH] != 1 and depth > 1
    worth = max(batches * max(rows, FEW_ROWS) * _visited(product) * depth // _SMALLEST_TASK, 1)
    cores = min(call.facts.units, worth)
    tasks = min(cores * _TASKS_PER_CORE, worth, _tile_count(product, FEW_ROWS, _PANEL))
    if rows <= FEW_ROWS and not across:
        launch(call, "cpu/few_rows.c", product, defines, tasks, 1)
        return

    panel_bytes = _PANEL * pieces_in(depth, 64) * 64
    panels = 2 if 2 * panel_bytes <= _PACKED_BYTES else 1
    blocks = batches * pieces_in(columns, panels * _PANEL)

    def cost(parts: int) -> int:  # Packing a block takes about as long as 32 rows do.
        return pieces_in(blocks * parts, cores) * (pieces_in(rows, parts) + 32)

    parts = min(range(1, cores + 1), key=cost)
    tasks = min(tasks, blocks * parts, max(_ROOM_BYTES // (panels * panel_bytes), cores))
    room = placer.room("packed", (tasks, panels * panel_bytes), "uint8")
    defines.update(PANELS=panels, ACROSS=int(across))
    launch(call, "cpu/panels.c", product, defines, tasks, 1, spare=room.memory, parts=parts)
