"""Peak memory of several plans that share an order, and each change by a few groups at a time."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.ledger import Ledger, book, book_group, new_ledger, open_ledger, settle
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.walk import copy_into
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Bools, Floats


class _Scratch(NamedTuple):
    touched: Index  # the tensors that the moved groups write or read
    is_touched: Bools  # (tensors,) all false between plans


class LedgerBank:
    """A ledger for each plan. A plan that comes again has only its moved groups booked anew."""

    def __init__(self, tables: Tables, order: Index, plans: int) -> None:
        self.tables, self.order, blank = tables, order, new_ledger(tables)
        self.ledgers = Ledger._make(
            np.repeat(field[None], plans, axis=0) if isinstance(field, np.ndarray) else field
            for field in blank
        )
        self.booked, self.is_open = np.zeros((plans, len(tables.state)), np.uint32), np.zeros(plans, bool)
        self.scratch = _Scratch(np.zeros(len(tables.size), np.uint32), np.zeros(len(tables.size), bool))

    def peaks(self, plans: np.ndarray, assignments: Index) -> Floats:
        """`(plans, devices)`, for the plans of these numbers."""
        state = self.ledgers, self.booked, self.is_open
        _update(self.tables, self.order, state, self.scratch, index(plans), assignments)
        return self.ledgers.peak[plans]


@step
def _ledger_of(bank: Ledger, plan: int) -> Ledger:
    return Ledger(
        bank.position[plan],
        bank.rise[plan],
        bank.fall[plan],
        bank.sends_freed[plan],
        bank.freed_by[plan],
        bank.state[plan],
        bank.update[plan],
        bank.peak[plan],
        bank.level[plan],
        bank.first_reader[plan],
        bank.last_reader[plan],
        bank.block_bits,
        bank.stale[plan],
        bank.block_change[plan],
        bank.block_peak[plan],
    )


@step
def _touch(scratch: _Scratch, tensors: Index, count: int) -> int:
    for tensor in tensors:
        if not scratch.is_touched[tensor]:
            scratch.is_touched[tensor], scratch.touched[count] = True, tensor
            count += 1
    return count


@step
def _rebook(tables: Tables, ledger: Ledger, scratch: _Scratch, booked: Index, assignment: Index) -> None:
    count = 0
    for group in range(len(booked)):
        if booked[group] != assignment[group]:
            book_group(tables, booked, ledger, group, -1)
            book_group(tables, assignment, ledger, group, 1)
            for op in tables.members[tables.member_start[group] : tables.member_start[group + 1]]:
                ledger.stale[ledger.position[op] >> ledger.block_bits] = True  # its workspace moves too
                count = _touch(
                    scratch, tables.inputs[tables.input_start[op] : tables.input_start[op + 1]], count
                )
                count = _touch(
                    scratch, tables.outputs[tables.output_start[op] : tables.output_start[op + 1]], count
                )
    for tensor in scratch.touched[:count]:
        book(tables, booked, ledger, tensor, -1)
        book(tables, assignment, ledger, tensor, 1)
        scratch.is_touched[tensor] = False


@kernel
def _update(
    tables: Tables,
    order: Index,
    state: tuple[Ledger, Index, Bools],
    scratch: _Scratch,
    plans: Index,
    assignments: Index,
) -> None:
    ledgers, booked, is_open = state
    for row in range(len(plans)):
        plan, assignment = plans[row], assignments[row]
        ledger = _ledger_of(ledgers, plan)
        if is_open[plan]:
            _rebook(tables, ledger, scratch, booked[plan], assignment)
            settle(tables, assignment, order, ledger)
        else:
            open_ledger(tables, assignment, order, ledger)
        is_open[plan] = True
        copy_into(booked[plan], assignment)
