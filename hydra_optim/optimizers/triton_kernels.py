# ruff: noqa: ANN001, ANN003, ANN201, ANN202, SIM102, SIM108, SIM300
# mypy: ignore-errors
# Triton reads annotations as its own types, and compiles only a part of Python.
"""The Triton kernels that all algorithms share. Each algorithm's own part is in its file.

They find every tensor through a table of addresses, so one launch covers the whole model. A parameter is cut into
chunks of `CHUNK` elements, and one program handles one chunk. The arguments that recur:

- `table` has a row of `COLUMNS` integers for each parameter.
- `owners` gives each chunk's row.
- `gradients` gives each row's gradient address in this step, or 0 if it has no gradient.
- `settings` has a row of `SETTINGS` floats for each parameter group.
- `row` and `group` point at one row of `table` and of `settings`.
- `cell` points at one address in `table` or `gradients`, and `at` has the positions of elements in that tensor.
- `in_fp32` is 1 if `gradients` points at the masters' fp32 gradients, and not at the half-precision ones.
- `DTYPE` is the parameter's, and `WEIGHT_DTYPE` that of what the algorithm updates. They differ where it has a master.
- `FAST` chooses vector loads of a whole chunk, in place of masked loads of its pieces.

All arithmetic is in fp32. Sums are taken in a fixed order and without atomics, so that runs repeat.
"""

from types import SimpleNamespace

from hydra_optim.optimizers import block_codes

try:
    import triton.language as tl
    from triton import jit

    HAS_TRITON = True
except ImportError:  # Triton is optional. With these stand-ins, the kernels are defined and never run.
    HAS_TRITON = False
    tl = SimpleNamespace(constexpr=lambda value: value)

    def jit(function=None, **_):
        return function or jit


CHUNK = tl.constexpr(2048)
PIECE = tl.constexpr(512)  # masked loads take a chunk in such pieces, or their addresses would fill the registers
BLOCK = tl.constexpr(block_codes.BLOCK)
WIDE = tl.constexpr(512)  # how many values the small kernels take at a time

# The table's columns. An address is 0 where the parameter has no such tensor.
WEIGHT = tl.constexpr(0)
MASTER = tl.constexpr(1)
_STATE = range(2, 5)  # the algorithm's, in the order of its `all_state_keys`
FIRST_STATE = tl.constexpr(_STATE.start)
TO_SCALES = tl.constexpr(len(_STATE))  # from a moment's column to that of its scales, if it is in codes
AVERAGE = tl.constexpr(8)
STEP = tl.constexpr(9)
SIZE = tl.constexpr(10)  # this column and those below hold numbers, not addresses
GROUP = tl.constexpr(11)
FIRST_CHUNK = tl.constexpr(12)
MISALIGNMENT = tl.constexpr(13)  # 0 if all the row's tensors start at a multiple of 16 bytes
IS_PENALISED = tl.constexpr(14)
IS_FIRST_UPDATE = tl.constexpr(15)  # see `Algorithm.starts_differently`
COUNTS_IDLE_STEPS = tl.constexpr(16)
HAS_SMALL_STATE = tl.constexpr(17)
FIRST_POSITION = tl.constexpr(18)  # see `TableEntry.first_position`
PADDED_SIZE = tl.constexpr(19)  # what is cut into chunks: the size if short blocks of codes were full
# For codes. Where blocks aren't simply stretches of memory, the parameter is taken as rows by channels by the rest.
HAS_SCATTERED_BLOCKS = tl.constexpr(20)
ROW_LENGTH = tl.constexpr(21)
CHANNEL_LENGTH = tl.constexpr(22)
STRIDES = tl.constexpr(23)  # three columns
COLUMNS = tl.constexpr(26)

# How a pass writes the moments: not at all, or with which rounding.
NOT_AT_ALL, NEAREST, STOCHASTIC = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

# A group's settings.
LR = tl.constexpr(0)
SIGN = tl.constexpr(1)  # -1 to maximise
COUPLED_DECAY = tl.constexpr(2)  # weight decay that is added to the gradient
_OWN_SETTINGS = range(3, 12)  # the algorithm's
SETTINGS = tl.constexpr(12)

INFINITY = tl.constexpr(float("inf"))
SHRINK = tl.constexpr(2.0**-70)  # times this, no fp32 number's square overflows


def state_columns(count):
    """The table's columns for an algorithm's first `count` state tensors."""
    return [tl.constexpr(_STATE[index]) for index in range(count)]


def own_settings(count):
    """The places of an algorithm's first `count` settings."""
    return [tl.constexpr(_OWN_SETTINGS[index]) for index in range(count)]


@jit
def _find_chunk(table, owners, gradients, chunk):
    """The chunk's row, where it starts and ends, and whether vector loads are safe: they need it full and aligned."""
    index = tl.load(owners + chunk)
    row = table + index * COLUMNS
    start = (chunk - tl.load(row + FIRST_CHUNK)) * CHUNK  # 64 bits, as the table is
    size = tl.load(row + SIZE)
    misalignment = (tl.load(row + MISALIGNMENT) | tl.load(gradients + index)) & 15
    is_fast = (start + CHUNK <= size) & (misalignment == 0)
    return index, row, start, tl.minimum(start + CHUNK, size), is_fast.to(tl.int32)


@jit
def _elements_from(start, FAST: tl.constexpr):
    """The positions that are handled at once: the whole chunk, or a piece."""
    if FAST:
        at = start + tl.arange(0, CHUNK)
    else:
        at = start + tl.arange(0, PIECE)
    return at


@jit
def _scattered_blocks(row, blocks):
    """Where the blocks' elements lie in memory, and their numbers. Padding is said to lie at the tensor's end."""
    length, channel_length = tl.load(row + ROW_LENGTH).to(tl.int32), tl.load(row + CHANNEL_LENGTH).to(tl.int32)
    blocks_in_row = (length + BLOCK - 1) // BLOCK
    rows = (blocks.to(tl.int32) // blocks_in_row).to(tl.int64)
    columns = (blocks - rows * blocks_in_row).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[None, :]
    channels = columns // channel_length
    at = rows * tl.load(row + STRIDES) + channels * tl.load(row + STRIDES + 1)
    at += (columns - channels * channel_length) * tl.load(row + STRIDES + 2)
    return tl.where((blocks >= 0) & (columns < length), at, tl.load(row + SIZE)), rows * length + columns


@jit
def _place(row, start, end, multiplier, offset, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    """The elements that are updated at once, as `at` and `end`; their blocks, or -1; and their random bits.

    With codes they form a matrix, which has a line for each block.
    """
    if STATE_DTYPE != tl.int8:
        at = _elements_from(start, FAST)
        numbers, blocks = at, start
    elif FAST:
        blocks = start // BLOCK + tl.arange(0, CHUNK // BLOCK)[:, None]
        at = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
        numbers = at
    else:
        blocks = start // BLOCK + tl.arange(0, PIECE // BLOCK)[:, None]
        blocks = tl.where(blocks * BLOCK < end, blocks, -1)
        at, numbers = _scattered_blocks(row, blocks)
        end = tl.load(row + SIZE)
    bits = (numbers.to(tl.int32) + tl.load(row + FIRST_POSITION).to(tl.int32)) * multiplier + offset
    return at, end, blocks, bits


@jit
def pointer_in(cell, DTYPE: tl.constexpr, FAST: tl.constexpr):
    pointer = tl.load(cell).to(tl.pointer_type(DTYPE))
    if FAST:  # four elements at a time in every dtype, or threads would have to swap elements between loads
        if DTYPE == tl.float32:
            pointer = tl.multiple_of(pointer, 16)
        elif DTYPE == tl.int8 or DTYPE == tl.uint8:
            pointer = tl.multiple_of(pointer, 4)
        else:
            pointer = tl.multiple_of(pointer, 8)
    return pointer


@jit
def load(cell, at, end, DTYPE: tl.constexpr, FAST: tl.constexpr):
    """The elements `at` of the tensor whose address is in `cell`. Those from `end` on are 0."""
    if FAST:
        values = tl.load(pointer_in(cell, DTYPE, FAST) + at)
    else:
        values = tl.load(pointer_in(cell, DTYPE, FAST) + at, at < end, other=0)
    return values.to(tl.float32)


@jit
def _round(values, DTYPE: tl.constexpr):
    """To the nearest, with ties to even. For bf16 this is spelt out, since Triton's interpreter would truncate."""
    if DTYPE == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        values = tl.where(values == values, nearest.to(tl.float32, bitcast=True), values)
    return values.to(DTYPE)


@jit
def round_to_bf16(values, bits):
    """As `noise.round_to_bf16_`."""
    rounded = (values.to(tl.int32, bitcast=True) + ((bits >> 16) & 0xFFFF)) & -0x10000
    return tl.where(values == values, rounded.to(tl.float32, bitcast=True), values)


@jit
def store(cell, at, end, values, DTYPE: tl.constexpr, FAST: tl.constexpr):
    if FAST:
        tl.store(pointer_in(cell, DTYPE, FAST) + at, _round(values, DTYPE))
    else:
        tl.store(pointer_in(cell, DTYPE, FAST) + at, _round(values, DTYPE), at < end)


@jit
def _load_weight(row, at, end, DTYPE: tl.constexpr, WEIGHT_DTYPE: tl.constexpr, FAST: tl.constexpr):
    weight = load(row + WEIGHT, at, end, DTYPE, FAST)
    if DTYPE != WEIGHT_DTYPE:  # a weight that was written since the last step wins over its master
        master = load(row + MASTER, at, end, tl.float32, FAST)
        weight = tl.where(_round(master, DTYPE).to(tl.float32) == weight, master, weight)
    return weight


@jit
def _load_clipped_gradient(
    cell, at, end, factor, max_value, in_fp32, DTYPE: tl.constexpr, WEIGHT_DTYPE: tl.constexpr, FAST: tl.constexpr
):
    if DTYPE == WEIGHT_DTYPE:
        gradient = load(cell, at, end, DTYPE, FAST)
    elif in_fp32 != 0:
        gradient = load(cell, at, end, tl.float32, FAST)
    else:
        gradient = load(cell, at, end, DTYPE, FAST)
    gradient *= factor
    gradient = tl.where(gradient > max_value, max_value, gradient)  # unlike a minimum, this keeps a NaN
    return tl.where(gradient < -max_value, -max_value, gradient)


@jit
def _is_penalised(row, l1, l2):
    return tl.load(row + IS_PENALISED).to(tl.float32) * (l1 + l2) != 0


@jit
def sign_of(values):
    return tl.where(values > 0, 1.0, tl.where(values < 0, -1.0, 0.0))


@jit
def _penalty(weight, l1, l2):
    return sign_of(weight) * l1 + weight * l2


@jit
def _sum_of_squares(values):
    total = tl.sum(values * values).to(tl.float64)
    if total == INFINITY:  # perhaps only the squares overflowed
        shrunk = values * SHRINK
        total = tl.sum(shrunk * shrunk).to(tl.float64) / SHRINK / SHRINK
    return total


@jit
def _add_to_norm(total, values, order, IS_L2: tl.constexpr):
    if IS_L2:
        total += _sum_of_squares(values)
    elif order == float("inf"):  # a maximum may drop a NaN, so it counts as infinite
        total = tl.maximum(total, tl.max(tl.where(values == values, tl.abs(values), INFINITY)).to(tl.float64))
    else:
        total += tl.sum(tl.exp(tl.log(tl.abs(values).to(tl.float64)) * order))
    return total


@jit(do_not_specialize=["first_chunk", "in_fp32"])
def measure(
    table, owners, gradients, first_chunk,
    early_divisor, clip_factors, max_value, l1, l2, in_fp32,
    partial_sums, order,
    IS_L2: tl.constexpr, DTYPE: tl.constexpr, WEIGHT_DTYPE: tl.constexpr,
):  # fmt: skip
    """Each chunk's sum of |gradient| ** order; for an infinite order, its largest |gradient|."""
    chunk = first_chunk + tl.program_id(0)
    index, row, chunk_start, end, is_fast = _find_chunk(table, owners, gradients, chunk)
    if tl.load(gradients + index) == 0:
        tl.store(partial_sums + chunk, 0.0)
    else:
        factor = tl.load(clip_factors + index) / tl.load(early_divisor)
        for FAST in tl.static_range(2):  # the same code twice: with masks, and with vector loads
            if is_fast == FAST:
                total, start = tl.zeros([], tl.float64), chunk_start
                while start < end:
                    at = _elements_from(start, FAST)
                    gradient = _load_clipped_gradient(
                        gradients + index, at, end, factor, max_value, in_fp32, DTYPE, WEIGHT_DTYPE, FAST
                    )
                    if _is_penalised(row, l1, l2):
                        gradient += _penalty(_load_weight(row, at, end, DTYPE, WEIGHT_DTYPE, FAST), l1, l2)
                    total = _add_to_norm(total, gradient, order, IS_L2)
                    start += at.shape[0]
                tl.store(partial_sums + chunk, total)


@jit
def _reduce(values, count, MAXIMUM: tl.constexpr):
    """The sum, or the maximum, of `count` fp64 values that aren't negative."""
    total = tl.zeros([WIDE], tl.float64)
    start = tl.program_id(0).to(tl.int64) * 0  # a 64-bit zero, since a loop can't change a variable's type
    while start < count:
        at = start + tl.arange(0, WIDE)
        some = tl.load(values + at, at < count, other=0.0)
        if MAXIMUM:
            total = tl.maximum(total, some)
        else:
            total += some
        start += WIDE
    if MAXIMUM:
        result = tl.max(total)
    else:
        result = tl.sum(total)
    return result


@jit(do_not_specialize=["chunk_count"])
def sum_chunks(table, partial_sums, chunk_count, sums, MAXIMUM: tl.constexpr):
    """From each chunk's sums to each parameter's. The grid is rows by quantities, and so is `sums`."""
    index, quantity = tl.program_id(0), tl.program_id(1)
    row = table + index * COLUMNS
    own = partial_sums + quantity * chunk_count + tl.load(row + FIRST_CHUNK)
    total = _reduce(own, (tl.load(row + PADDED_SIZE) + CHUNK - 1) // CHUNK, MAXIMUM)
    tl.store(sums + index * tl.num_programs(1) + quantity, total)


@jit(do_not_specialize=["row_count"])
def decide(
    sums, row_count, order, clip_limit, own_limit, divisor, skip, norm_out, divisor_out, skip_out,
    MAXIMUM: tl.constexpr,
):  # fmt: skip
    """One program: the unscaled norm, the divisor with the global clips in it, and whether to skip."""
    norm = _reduce(sums, row_count, MAXIMUM)
    if not MAXIMUM:
        norm = tl.exp(tl.log(norm) / order)
    scale = tl.load(divisor).to(tl.float64)
    norm = norm / scale
    excess = tl.maximum(tl.maximum((norm + 1e-6) / clip_limit, norm / own_limit), 1.0)
    new_divisor = (scale * excess).to(tl.float32)
    goes_ahead = (norm < INFINITY) & (new_divisor < INFINITY) & (tl.load(skip) == 0)
    tl.store(norm_out, norm)
    tl.store(divisor_out, new_divisor)
    tl.store(skip_out, tl.where(goes_ahead, 0.0, 1.0))


@jit
def _store_weight(row, at, end, weight, DTYPE: tl.constexpr, WEIGHT_DTYPE: tl.constexpr, FAST: tl.constexpr):
    """Store the weight, and its master if it has one. Returns the more exact of the two, as stored."""
    store(row + WEIGHT, at, end, weight, DTYPE, FAST)
    if DTYPE != WEIGHT_DTYPE:
        store(row + MASTER, at, end, weight, tl.float32, FAST)
    return _round(weight, WEIGHT_DTYPE).to(tl.float32)


@jit
def _move_average(row, at, end, weight, share, FAST: tl.constexpr):
    if tl.load(row + AVERAGE) != 0:
        average = load(row + AVERAGE, at, end, tl.float32, FAST)
        store(row + AVERAGE, at, end, average + (weight - average) * tl.load(share), tl.float32, FAST)


@jit(do_not_specialize=["first_chunk", "in_fp32", "chunk_count", "multiplier", "offset"])
def update(
    table, owners, gradients, first_chunk,
    early_divisor, clip_factors, max_value, l1, l2, in_fp32,
    settings, divisor, skip, corrections, average_share, partial_sums, chunk_count, multiplier, offset, sums,
    DIRECTION: tl.constexpr, LR_FACTOR: tl.constexpr, MEASURES: tl.constexpr,
    DTYPE: tl.constexpr, WEIGHT_DTYPE: tl.constexpr,
    STATE_DTYPE: tl.constexpr, SMALL_DTYPE: tl.constexpr, ROUNDS_WEIGHTS: tl.constexpr,
):  # fmt: skip
    """One pass over weights, gradients and state.

    `DIRECTION` and `LR_FACTOR` are functions from the algorithm's `Kernel`. A pass that `MEASURES` moves no weight.
    `SMALL_DTYPE`, unless None, replaces `STATE_DTYPE` in the rows that have small state. `multiplier` and `offset` are
    the step's `Noise`.
    """
    chunk = first_chunk + tl.program_id(0)
    index, row, chunk_start, end, is_fast = _find_chunk(table, owners, gradients, chunk)
    group = settings + tl.load(row + GROUP) * SETTINGS
    has_gradient = tl.load(gradients + index) != 0
    goes_ahead = tl.load(skip) == 0
    factor = tl.load(clip_factors + index) / tl.load(early_divisor)
    lr = tl.load(group + LR)
    if LR_FACTOR is not None:
        lr *= LR_FACTOR(group, sums + 2 * index)
    padded_end, is_small = end, 0
    if SMALL_DTYPE is not None:
        padded_end = tl.minimum(chunk_start + CHUNK, tl.load(row + PADDED_SIZE))
        is_small = tl.load(row + HAS_SMALL_STATE)
        is_fast = tl.where(tl.load(row + HAS_SCATTERED_BLOCKS) != 0, 0, is_fast)

    # The same code several times: for each format of the state, with masks and with vector loads.
    for SMALL in tl.static_range(1 if SMALL_DTYPE is None else 2):
        for FAST in tl.static_range(2):
            if goes_ahead & has_gradient & (is_fast == FAST) & (is_small == SMALL):
                weight_squares, direction_squares = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
                start = chunk_start
                while start < padded_end:
                    at, stop, blocks, bits = _place(
                        row, start, padded_end, multiplier, offset, SMALL_DTYPE if SMALL else STATE_DTYPE, FAST
                    )
                    weight = _load_weight(row, at, stop, DTYPE, WEIGHT_DTYPE, FAST)
                    gradient = weight  # a stand-in for a second pass that needs none
                    if LR_FACTOR is None or SMALL_DTYPE is not None:
                        gradient = _load_clipped_gradient(
                            gradients + index, at, stop, factor, max_value, in_fp32, DTYPE, WEIGHT_DTYPE, FAST
                        )
                        if _is_penalised(row, l1, l2):
                            gradient += _penalty(weight, l1, l2)
                        gradient *= tl.load(group + SIGN) / tl.load(divisor)
                        gradient += weight * tl.load(group + COUPLED_DECAY)

                    writing = NOT_AT_ALL if MEASURES and SMALL_DTYPE is not None else STOCHASTIC if SMALL else NEAREST
                    direction = DIRECTION(
                        row, group, corrections + 2 * index, (at, stop, blocks, bits, writing), weight, gradient,
                        SMALL_DTYPE if SMALL else STATE_DTYPE, FAST,
                    )  # fmt: skip
                    if MEASURES:
                        weight_squares += _sum_of_squares(weight)
                        direction_squares += _sum_of_squares(tl.where(at < stop, direction, 0.0))
                    else:
                        weight -= direction * lr
                        if ROUNDS_WEIGHTS:
                            weight = round_to_bf16(weight, bits)
                        weight = _store_weight(row, at, stop, weight, DTYPE, WEIGHT_DTYPE, FAST)
                        _move_average(row, at, stop, weight, average_share, FAST)
                    start += CHUNK if FAST else PIECE
                if MEASURES:
                    tl.store(partial_sums + chunk, weight_squares)
                    tl.store(partial_sums + chunk_count + chunk, direction_squares)

    # The average of a parameter without a gradient still moves towards it.
    if not MEASURES:
        if goes_ahead & (tl.load(gradients + index) == 0) & (tl.load(row + AVERAGE) != 0):
            piece_start = chunk_start
            while piece_start < end:
                piece = _elements_from(piece_start, False)
                idle_weight = _load_weight(row, piece, end, DTYPE, WEIGHT_DTYPE, False)
                _move_average(row, piece, end, idle_weight, average_share, False)
                piece_start += PIECE
