"""The memory rule of `lowering/buffers.py` inside kernels, for many plans and for moves.

Each tensor is booked against the ops at which it appears and disappears. A search can then re-book
only the tensors that a move touches, and rescan only the blocks of the order that changed.
"""

import math
from typing import NamedTuple

import numpy as np

from laplacer.cost.tables import Index, Tables
from laplacer.cost.threads import over_rows
from laplacer.cost.walk import clear
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Bools, Floats
from laplacer.timing import later

NOBODY = 2**32 - 1


class Ledger(NamedTuple):
    position: Index  # (ops,) in the order
    rise: Floats  # (ops,) bytes that appear on the op's device as it starts
    fall: Floats  # (ops,) bytes that leave its device after it
    sends_freed: Index  # (ops,) how many tensors leave other devices after it
    freed_by: Index  # (tensors,) the remote reader after which a tensor leaves its home
    state: Floats  # (devices,)
    update: Floats  # (devices,) more bytes while the optimizer runs
    peak: Floats  # (devices,)
    level: Floats  # (devices,)
    first_reader: Index  # (devices,) scratch, NOBODY between calls
    last_reader: Index
    block_bits: int  # a block is 2**block_bits positions
    stale: Bools  # (blocks,)
    block_change: Floats  # (blocks, devices)
    block_peak: Floats  # (blocks, devices) above the level at the block's start


def new_ledger(tables: Tables) -> Ledger:
    ops, devices = len(tables.group_of), len(tables.capacity)
    bits = max(3, int(math.log2(ops * devices) / 2) - 2)  # balances rescanning against summing blocks
    blocks = (ops >> bits) + 1
    return Ledger(
        position=np.zeros(ops, np.uint32),
        rise=np.zeros(ops),
        fall=np.zeros(ops),
        sends_freed=np.zeros(ops, np.uint32),
        freed_by=np.zeros(len(tables.size), np.uint32),
        state=np.zeros(devices),
        update=np.zeros(devices),
        peak=np.zeros(devices),
        level=np.zeros(devices),
        first_reader=np.full(devices, NOBODY, np.uint32),
        last_reader=np.zeros(devices, np.uint32),
        block_bits=bits,
        stale=np.ones(blocks, bool),
        block_change=np.zeros((blocks, devices)),
        block_peak=np.zeros((blocks, devices)),
    )


@step
def _enter(ledger: Ledger, column: Floats, op: int, amount: float) -> None:
    column[op] += amount
    ledger.stale[ledger.position[op] >> ledger.block_bits] = True


@step
def book_group(tables: Tables, assignment: Index, ledger: Ledger, group: int, sign: int) -> None:
    ledger.state[assignment[group]] += sign * tables.state[group]
    ledger.update[assignment[group]] += sign * tables.update[group]


@routine
def book(tables: Tables, assignment: Index, ledger: Ledger, tensor: int, sign: int) -> None:
    """Enter (sign 1) or withdraw (sign -1) the buffers of one tensor."""
    producer, amount, position = tables.producer[tensor], sign * tables.size[tensor], ledger.position
    home = assignment[tables.group_of[producer]]
    reads = range(tables.reader_start[tensor], tables.reader_start[tensor + 1])
    _enter(ledger, ledger.rise, producer, amount)
    for read in reads:
        reader = tables.readers[read]
        device = assignment[tables.group_of[reader]]
        if ledger.first_reader[device] == NOBODY:
            ledger.first_reader[device] = ledger.last_reader[device] = reader
        elif position[reader] < position[ledger.first_reader[device]]:
            ledger.first_reader[device] = reader
        elif position[reader] > position[ledger.last_reader[device]]:
            ledger.last_reader[device] = reader
    last_use = producer
    for read in reads:
        device = assignment[tables.group_of[tables.readers[read]]]
        first, last = ledger.first_reader[device], ledger.last_reader[device]
        if first != NOBODY:
            ledger.first_reader[device] = NOBODY
            if device != home:
                _enter(ledger, ledger.rise, first, amount)
                _enter(ledger, ledger.fall, last, amount)
            use = last if device == home else first
            if position[use] > position[last_use]:
                last_use = use
    ledger.freed_by[tensor] = NOBODY
    if assignment[tables.group_of[last_use]] != home:
        ledger.freed_by[tensor] = last_use
        _enter(ledger, ledger.sends_freed, last_use, sign)
    elif last_use != producer:
        _enter(ledger, ledger.fall, last_use, amount)


@step
def _scan_block(tables: Tables, assignment: Index, order: Index, ledger: Ledger, block: int) -> None:
    change, peak = ledger.block_change[block], ledger.block_peak[block]
    clear(change)
    clear(peak)
    for here in range(block << ledger.block_bits, min((block + 1) << ledger.block_bits, len(order))):
        op = order[here]
        device = assignment[tables.group_of[op]]
        level = change[device] + ledger.rise[op]
        peak[device] = later(peak[device], level + tables.workspace[op])
        change[device] = level - ledger.fall[op]
        if ledger.sends_freed[op]:
            for read in range(tables.input_start[op], tables.input_start[op + 1]):
                tensor = tables.inputs[read]
                if ledger.freed_by[tensor] == op:
                    change[assignment[tables.group_of[tables.producer[tensor]]]] -= tables.size[tensor]


@routine
def settle(tables: Tables, assignment: Index, order: Index, ledger: Ledger) -> float:
    """Bring `ledger.peak` up to date. Returns the bytes over capacity, summed over devices."""
    devices = len(ledger.peak)
    for device in range(devices):
        ledger.peak[device] = ledger.level[device] = ledger.state[device]
    for block in range(len(ledger.stale)):
        if ledger.stale[block]:
            _scan_block(tables, assignment, order, ledger, block)
            ledger.stale[block] = False
        for device in range(devices):
            level = ledger.level[device]
            ledger.peak[device] = later(ledger.peak[device], level + ledger.block_peak[block, device])
            ledger.level[device] = level + ledger.block_change[block, device]
    excess = 0.0
    for device in range(devices):
        ledger.peak[device] = later(ledger.peak[device], ledger.level[device] + ledger.update[device])
        excess += later(ledger.peak[device] - tables.capacity[device], 0.0)
    return excess


@routine
def open_ledger(tables: Tables, assignment: Index, order: Index, ledger: Ledger) -> float:
    """Book a whole plan afresh, and settle it."""
    clear(ledger.rise)
    clear(ledger.fall)
    clear(ledger.update)
    clear(ledger.sends_freed)
    clear(ledger.state)
    for here in range(len(order)):
        ledger.position[order[here]] = here
    for block in range(len(ledger.stale)):
        ledger.stale[block] = True
    for group in range(len(assignment)):
        book_group(tables, assignment, ledger, group, 1)
    for tensor in range(len(tables.size)):
        book(tables, assignment, ledger, tensor, 1)
    excess: float = settle(tables, assignment, order, ledger)
    return excess


def peaks_of_each(tables: Tables, assignments: Index, orders: Index) -> Floats:
    """`(assignments, devices)`. `orders` has a row per assignment, or one row for all."""
    peaks = np.empty((len(assignments), len(tables.capacity)))

    def run(rows: slice) -> None:
        own = orders if len(orders) == 1 else orders[rows]
        _fill_peaks(tables, assignments[rows], own, new_ledger(tables), peaks[rows])

    over_rows(run, len(assignments), 4 * len(tables.group_of))
    return peaks


@kernel
def _fill_peaks(tables: Tables, assignments: Index, orders: Index, ledger: Ledger, peaks: Floats) -> None:
    for row in range(len(peaks)):
        open_ledger(tables, assignments[row], orders[row % len(orders)], ledger)
        for device in range(peaks.shape[1]):
            peaks[row, device] = ledger.peak[device]
