"""Reading or writing an array's element in a few instructions. numba's general way takes some thirty."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.lowering import Lower

_DATA, _SHAPE = 4, 5  # among the fields of numba's arrays


def _is_element(array: Any, index: Any) -> bool:
    indices = index if isinstance(index, types.BaseTuple) else [index]
    return (
        type(array) is types.Array
        and (array.layout, array.ndim, array.aligned) == ("C", len(indices), True)
        and isinstance(array.dtype, types.Integer | types.Float | types.Boolean)
        and all(isinstance(kind, types.Integer) for kind in indices)
    )


class ElementLower(Lower):
    def lower_getitem(self, result: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if not self._is_direct(array, index):
            return super().lower_getitem(result, expression, array, index, signature)
        dtype = self.typeof(array.name).dtype
        value = self.context.unpack_value(self.builder, dtype, self._address(array, index))
        return self.context.cast(self.builder, value, dtype, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if not self._is_direct(array, index):
            return super().lower_setitem(array, index, value, signature)
        dtype = self.typeof(array.name).dtype
        stored = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), dtype)
        return self.context.pack_value(self.builder, dtype, stored, self._address(array, index))

    def _is_direct(self, array: Any, index: Any) -> bool:
        """`NUMBA_BOUNDSCHECK=1` gets numba's own way."""
        is_checked = self.context.enable_boundscheck
        return not is_checked and _is_element(self.typeof(array.name), self.typeof(index.name))

    def _address(self, array: Any, index: Any) -> Any:
        builder, fields, offset = self.builder, self.loadvar(array.name), None
        kind, value = self.typeof(index.name), self.loadvar(index.name)
        indices = [(kind, value)]
        if isinstance(kind, types.BaseTuple):
            indices = [(own, builder.extract_value(value, axis)) for axis, own in enumerate(kind)]
        for axis, (kind, value) in enumerate(indices):
            place = self.context.cast(builder, value, kind, types.intp)
            length = builder.extract_value(fields, [_SHAPE, axis]) if axis or kind.signed else None
            if kind.signed:
                is_from_end = builder.icmp_signed("<", place, ir.Constant(place.type, 0))
                place = builder.select(is_from_end, builder.add(place, length), place)
            offset = builder.add(builder.mul(offset, length), place) if axis else place
        return builder.gep(builder.extract_value(fields, _DATA), [offset])
