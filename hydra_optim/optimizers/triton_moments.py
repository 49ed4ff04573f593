# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""How an algorithm's Triton kernel reads and writes its moments, in whichever format they are.

`COLUMN` is the moment's in the table, and `place` is what `triton_kernels.update` hands the algorithm. A `STATE_DTYPE`
of int8 stands for the codes of `block_codes.py`, which has the same arithmetic with torch's operations.
"""

from hydra_optim.optimizers import block_codes, noise
from hydra_optim.optimizers.triton_kernels import (
    FIRST_STATE,
    INFINITY,
    NEAREST,
    STOCHASTIC,
    TO_SCALES,
    jit,
    load,
    pointer_in,
    round_to_bf16,
    store,
    tl,
)

_SMALLEST_SCALE = tl.constexpr(block_codes.SMALLEST_SCALE)
_NEXT_BITS = tl.constexpr(noise.NEXT_BITS)
_TO_DITHER = tl.constexpr(noise.TO_DITHER)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this rounds a small number, and leaves it in the sum's lowest bits


@jit
def _load_scales(cell, blocks):
    return tl.load(tl.load(cell + TO_SCALES).to(tl.pointer_type(tl.float32)) + blocks, blocks >= 0, other=0.0)


@jit
def load_mean(row, COLUMN: tl.constexpr, place, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    at, end, blocks, _, _ = place
    mean = load(row + COLUMN, at, end, STATE_DTYPE, FAST)
    if tl.int8 == STATE_DTYPE:
        mean = mean / (254 - tl.abs(mean)) * _load_scales(row + COLUMN, blocks)
    return mean


@jit
def load_square(row, COLUMN: tl.constexpr, place, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    at, end, blocks, _, _ = place
    if tl.int8 == STATE_DTYPE:
        root = (load(row + COLUMN, at, end, tl.uint8, FAST) + 1) * (_load_scales(row + COLUMN, blocks) / 256)
        square = root * root
        if not FAST:
            square = tl.where(at < end, square, 0.0)
    else:
        square = load(row + COLUMN, at, end, STATE_DTYPE, FAST)
    return square


@jit
def _own_bits(bits, COLUMN: tl.constexpr):
    for _ in tl.static_range(COLUMN - FIRST_STATE + 1):
        bits *= _NEXT_BITS
    return bits


@jit
def _store_floats(row, COLUMN: tl.constexpr, place, values, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    at, end, _, bits, writing = place
    if writing == STOCHASTIC:
        store(row + COLUMN, at, end, round_to_bf16(values, _own_bits(bits, COLUMN)), STATE_DTYPE, FAST)
    elif writing == NEAREST:
        store(row + COLUMN, at, end, values, STATE_DTYPE, FAST)


@jit
def _scales_of(sizes):
    return tl.maximum(tl.max(sizes, axis=1, keep_dims=True), _SMALLEST_SCALE)


@jit
def _store_codes(row, COLUMN: tl.constexpr, place, unrounded, lowest, highest, scales, FAST: tl.constexpr):
    at, end, blocks, bits, writing = place
    if writing == STOCHASTIC:
        dithered = unrounded + _own_bits(bits, COLUMN).to(tl.float32) * _TO_DITHER
        codes = (tl.minimum(tl.maximum(dithered, lowest), highest) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
        if FAST:
            tl.store(pointer_in(row + COLUMN, tl.int8, FAST) + at, codes)
        else:
            tl.store(pointer_in(row + COLUMN, tl.int8, FAST) + at, codes, at < end)
        # One thread writes a scale that others have read. Their values went into it, so they are done with the old one.
        tl.store(tl.load(row + COLUMN + TO_SCALES).to(tl.pointer_type(tl.float32)) + blocks, scales, blocks >= 0)


@jit
def store_mean(row, COLUMN: tl.constexpr, place, mean, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    if tl.int8 == STATE_DTYPE:
        mean = tl.where(tl.abs(mean) < INFINITY, mean, 0.0)
        scales = _scales_of(tl.abs(mean))
        _store_codes(row, COLUMN, place, mean / (tl.abs(mean) + scales) * 254, -127.0, 127.0, scales, FAST)
    else:
        _store_floats(row, COLUMN, place, mean, STATE_DTYPE, FAST)


@jit
def store_square(row, COLUMN: tl.constexpr, place, square, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    if tl.int8 == STATE_DTYPE:
        root = tl.sqrt(tl.where(square == square, square, 0.0))
        scales = _scales_of(root)
        _store_codes(row, COLUMN, place, root * (256 / scales) - 1, 0.0, 255.0, scales, FAST)
    else:
        _store_floats(row, COLUMN, place, square, STATE_DTYPE, FAST)
