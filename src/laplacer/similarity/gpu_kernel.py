"""The product graph's matrix-vector product in Triton. Importing this needs the extra `gpu`."""

# Triton reads annotations as the types of a kernel's arguments, so only its own are given.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def walk(
    p, y, pairs, running, blocks_a, blocks_b,
    first_block, first_strip, column, weight, features, mismatch, mask,
    FEATURES: tl.constexpr, LABELS: tl.constexpr, STRIPS: tl.constexpr,
):  # fmt: skip
    """y = W p, both (pairs, 8 blocks_a, 8 blocks_b). A program makes one 8×8 block of one pair's y.

    It takes STRIPS strips of each graph at a time: 8 (a tile, read through its mask) or 1 (CSR).
    """
    program = tl.program_id(0).to(tl.int64)
    pair, block_a, block_b = (
        program // (blocks_a * blocks_b),
        program // blocks_b % blocks_a,
        program % blocks_b,
    )
    a, b = tl.load(pairs + 2 * pair), tl.load(pairs + 2 * pair + 1)
    rows_a, rows_b = tl.load(first_block + a) + block_a, tl.load(first_block + b) + block_b
    inside = (rows_a < tl.load(first_block + a + 1)) & (rows_b < tl.load(first_block + b + 1))
    if inside & (tl.load(running + pair) != 0):
        width = 8 * blocks_b
        origin = pair * 8 * blocks_a * width
        place = tl.arange(0, 8 * STRIPS)
        feature = place // 8 * (8 * FEATURES) + place % 8
        sums = tl.zeros((8 * STRIPS, 8 * STRIPS), y.dtype.element_ty)
        s, stop_a = tl.load(first_strip + rows_a), tl.load(first_strip + rows_a + 1)
        while s < stop_a:
            filled_a = place >= 0
            if STRIPS == 8:
                filled_a = (tl.load(mask + s // 8) >> place.to(tl.int64) & 1) != 0
            weight_a = tl.load(weight + 8 * s + place, filled_a, 0)
            row = origin + tl.load(column + 8 * s + place).to(tl.int64) * width
            t, stop_b = tl.load(first_strip + rows_b), tl.load(first_strip + rows_b + 1)
            while t < stop_b:
                filled_b = place >= 0
                if STRIPS == 8:
                    filled_b = (tl.load(mask + t // 8) >> place.to(tl.int64) & 1) != 0
                term = weight_a[:, None] * tl.load(weight + 8 * t + place, filled_b, 0)[None, :]
                exponent = tl.zeros((8 * STRIPS, 8 * STRIPS), y.dtype.element_ty)
                for f in tl.static_range(FEATURES):
                    ours = tl.load(features + 8 * (s * FEATURES + f) + feature, filled_a, 0)
                    theirs = tl.load(features + 8 * (t * FEATURES + f) + feature, filled_b, 0)
                    gap = ours[:, None] - theirs[None, :]
                    if f < LABELS:
                        term = tl.where(gap == 0, term, term * tl.load(mismatch + f))
                    else:
                        exponent -= gap * gap
                if FEATURES > LABELS:
                    term *= tl.exp(exponent)
                source = p + row[:, None] + tl.load(column + 8 * t + place)[None, :]
                sums += term * tl.load(source, filled_a[:, None] & filled_b[None, :], 0)
                t += STRIPS
            s += STRIPS
        block = tl.sum(tl.sum(tl.reshape(sums, (STRIPS, 8, STRIPS, 8)), 2), 0)
        lane = tl.arange(0, 8)
        tl.store(y + origin + (8 * block_a + lane)[:, None] * width + (8 * block_b + lane)[None, :], block)
