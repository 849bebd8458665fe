"""Products of one row with weights in the caller's layout, for calls too short to repay packing."""

from recurra.backends.cpu.ir import Code, Integer, Variable
from recurra.backends.cpu.tiles import BUSY_SUMS, multiply
from recurra.backends.cpu.vectors import Vector, totals
from recurra.compiler.views import View


def add_product(code: Code, result: Integer, left: Integer, weight: Integer, view: View) -> None:
    """Emit a call that adds `left @ view` to `result`, which is padded to whole vectors."""
    module = code.module
    name = "_".join(map(str, ("product", *view.shape, *view.strides))).replace("-", "minus")
    if name not in module:
        with module.function(name, 3) as body:
            (_along_rows if view.is_row_major else _along_columns)(body, view, *body.arguments)
    code.call(name, result, left, weight + view.offset * module.itemsize)


def _along_rows(code: Code, view: View, result: Integer, left: Integer, weight: Integer) -> None:
    """For `[in, out]` weights: an ordinary tile of one row."""
    lanes, size = code.module.lanes, code.module.itemsize

    def block(column: Integer, columns: int) -> None:
        offsets = [(column + start) * size for start in range(0, columns, lanes)]
        sums = [Variable(Vector.load(result + offset)) for offset in offsets]
        multiply(
            code,
            [sums],
            view.shape[0],
            left=lambda _, k: Vector.broadcast(left + k * size),
            right=lambda i, k: Vector.load(
                weight + k * (view.strides[0] * size) + offsets[i], min(lanes, columns - i * lanes)
            ),
        )
        for offset, total in zip(offsets, sums, strict=True):
            total.value.store(result + offset)

    for column, columns in code.blocks(view.shape[1], BUSY_SUMS * lanes):
        block(column, columns)


def _along_columns(code: Code, view: View, result: Integer, left: Integer, weight: Integer) -> None:
    """For `[out, in]` weights: a dot product for each lane of the result."""
    lanes, size = code.module.lanes, code.module.itemsize
    for column, columns in code.blocks(view.shape[1], lanes):
        sums = [Variable(Vector.of(code, 0)) for _ in range(lanes)]
        for k, count in code.blocks(view.shape[0], lanes):
            value = Vector.load(left + k * size, count)
            for i, total in enumerate(sums[:columns]):
                address = weight + ((column + i) * view.strides[1] + k) * size
                total.value = value.multiply_add(Vector.load(address, count), total.value)
        place = result + column * size
        (Vector.load(place) + totals([total.value for total in sums])).store(place)
