"""A checkpoint runs its ops again when the gradient arrives, though they need only what was saved.

Without that dependency a schedule would run them during the forward pass, and keep all that they make.
"""

from laplacer.sources.tracing.program import Op, Value

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "attention")


def await_gradients(ops: list[Op], loss_gradient: Op) -> None:
    """Set `Op.awaits`. A recomputation is a run of backward ops that no gradient has reached yet."""
    gradients, run = set[Value](loss_gradient.outputs()), list[Op]()
    for op in ops:
        if not op.backward or op is loss_gradient:
            continue
        if arrived := [value for value in op.reads() if value in gradients]:
            gradients.update(op.outputs())
            # Derivatives have such runs too, but only of a few pointwise ops, outside autograd.
            if any(each.has_autograd or each.kind in _PRODUCTS for each in run):
                _hold_back(run, arrived)
            run = []
        else:
            run.append(op)


def _hold_back(run: list[Op], gradients: list[Value]) -> None:
    made = {value for op in run for value in op.outputs()}
    for op in run:
        if made.isdisjoint(op.reads()):
            op.awaits = gradients
