"""The Triton kernel. It rounds where csrc/kernels/isa/update.cpp does.

One launch updates many tensors, which it finds through a table of 64-bit words with a line for
each: the columns below, of which the last nine hold the bits of a float64.
"""

# Triton reads the annotations as its own types, so they are not Python's.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

FIRST_BLOCK, COUNT = map(tl.constexpr, range(2))
MASTER, GRADIENT, EXP_AVG, EXP_AVG_SQ, COPY, AVERAGE = map(tl.constexpr, range(2, 8))
SCALE, LR, BETA1, BETA2, EPS, DECAY, FIRST_FACTOR, SECOND_FACTOR, AVERAGE_WEIGHT = map(
    tl.constexpr, range(8, 17)
)
COLUMNS = tl.constexpr(17)
BLOCK = tl.constexpr(1024)
APEX_ADAM_W, PYTORCH_ADAM = tl.constexpr(1), tl.constexpr(2)
# Before 3.6, the exact float32 root and quotient take subnormal numbers for zero. Those of float64
# round to the same float32, but are slower on a small GPU.
KEEPS_SUBNORMALS = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6))


@triton.jit
def _number(line, column: tl.constexpr):
    return tl.load(line + column).to(tl.float64, bitcast=True)


@triton.jit
def _array(line, column: tl.constexpr, dtype: tl.constexpr, aligned: tl.constexpr):
    """bfloat16 is handled as bits, which every GPU and Triton's interpreter round alike."""
    address = tl.load(line + column)
    # Before Triton 3.2, pointer_type() refuses a constexpr.
    if dtype == tl.bfloat16:
        pointer = address.to(tl.pointer_type(tl.uint16))
    elif dtype == tl.float16:
        pointer = address.to(tl.pointer_type(tl.float16))
    elif dtype == tl.float32:
        pointer = address.to(tl.pointer_type(tl.float32))
    else:
        pointer = address.to(tl.pointer_type(tl.float64))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _widen(stored):
    if stored.dtype == tl.uint16:
        return (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float16:
        return stored.to(tl.float32)
    else:
        return stored


@triton.jit
def _narrow(value, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(value != value, 0x7FC0, nearest_even).to(tl.uint16)
    elif dtype == tl.float16:
        return value.to(tl.float32).to(tl.float16)
    else:
        return value.to(dtype)


@triton.jit
def _root(value):
    """Triton's usual float32 root and quotient are approximate."""
    if KEEPS_SUBNORMALS and value.dtype == tl.float32:
        return tl.sqrt_rn(value)
    else:
        return tl.sqrt(value.to(tl.float64)).to(value.dtype)


@triton.jit
def _divide(dividend, divisor):
    if KEEPS_SUBNORMALS and divisor.dtype == tl.float32:
        return tl.div_rn(dividend, divisor)
    else:
        return (dividend.to(tl.float64) / divisor.to(tl.float64)).to(divisor.dtype)


@triton.jit
def _adam(line, p, g, m, v, mode: tl.constexpr):
    real: tl.constexpr = p.dtype
    decay, eps = _number(line, DECAY).to(real), _number(line, EPS).to(real)
    beta1, beta2 = _number(line, BETA1), _number(line, BETA2)
    first_factor = _number(line, FIRST_FACTOR).to(real)
    second_factor = _number(line, SECOND_FACTOR).to(real)
    if mode != APEX_ADAM_W:
        g = tl.where(decay != 0, g + decay * p, g)
    m = beta1.to(real) * m + (1 - beta1).to(real) * g
    v = beta2.to(real) * v + (1 - beta2).to(real) * g * g
    if mode == PYTORCH_ADAM:
        p -= _divide(first_factor * m, _root(v) * second_factor + eps)
    else:
        change = _divide(m * first_factor, _root(v * second_factor) + eps)
        if mode == APEX_ADAM_W:
            change = tl.where(decay != 0, change + decay * p, change)
        p -= _number(line, LR).to(real) * change
    return p, m, v


@triton.jit
def _update_block(
    line,
    scale,
    at,
    mask,
    mode: tl.constexpr,
    master: tl.constexpr,
    gradient: tl.constexpr,
    copy: tl.constexpr,
    average: tl.constexpr,
    aligned: tl.constexpr,
):
    masters = _array(line, MASTER, master, aligned) + at
    p = _widen(tl.load(masters, mask))
    if gradient is not None:
        firsts = _array(line, EXP_AVG, master, aligned) + at
        seconds = _array(line, EXP_AVG_SQ, master, aligned) + at
        g = _widen(tl.load(_array(line, GRADIENT, gradient, aligned) + at, mask))
        m, v = _widen(tl.load(firsts, mask)), _widen(tl.load(seconds, mask))
        p, m, v = _adam(line, p, g.to(p.dtype) * scale.to(p.dtype), m, v, mode)
        stored = _narrow(p, master)
        tl.store(masters, stored, mask)
        tl.store(firsts, _narrow(m, master), mask)
        tl.store(seconds, _narrow(v, master), mask)
        p = _widen(stored)
    if copy is not None:
        tl.store(_array(line, COPY, copy, aligned) + at, _narrow(p, copy), mask)
    if average is not None:
        averages = _array(line, AVERAGE, average, aligned) + at
        weight = _number(line, AVERAGE_WEIGHT)
        s = _widen(tl.load(averages, mask))
        s = tl.where(weight == 1, p.to(s.dtype), s + weight.to(s.dtype) * (p.to(s.dtype) - s))
        tl.store(averages, _narrow(s, average), mask)


@triton.jit(do_not_specialize=["lines"])
def adam_swa(
    table,
    lines,
    device_scale,
    mode: tl.constexpr,
    master: tl.constexpr,
    gradient: tl.constexpr,
    copy: tl.constexpr,
    average: tl.constexpr,
    aligned: tl.constexpr,
):
    """The four dtypes are None for tensors that are absent. `aligned` means to 16 bytes."""
    block = tl.program_id(0)
    low, high = lines * 0, lines
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * COLUMNS + FIRST_BLOCK) <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    line = table + low * COLUMNS

    scale = _number(line, SCALE) if device_scale is None else tl.load(device_scale)
    start, count = (block - tl.load(line + FIRST_BLOCK)) * BLOCK, tl.load(line + COUNT)
    at = start + tl.arange(0, BLOCK)
    # Only loads with no mask become 16 bytes wide.
    if start + BLOCK <= count:
        _update_block(line, scale, at, None, mode, master, gradient, copy, average, aligned)
    else:
        _update_block(line, scale, at, at < count, mode, master, gradient, copy, average, False)
