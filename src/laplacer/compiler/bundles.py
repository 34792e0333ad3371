"""Named tuples of arrays, passed by reference.

numba passes a tuple as all the words of all its members, which for `Tables` is some 250 arguments to every
step. Writing those out and optimising them away again took most of the time of compiling. A `Bundle` is one
pointer, to words that are filled in when Python calls the kernel. Kernels may read its fields and unpack it.
"""

import hashlib
from itertools import accumulate
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, lower_builtin, lower_getattr_generic, models, register_model, unbox

LOAD = "laplacer.load."
_WORD = ir.IntType(64)


class Bundle(types.NamedTuple):
    def __init__(self, members: list[Any], cls: Any) -> None:
        super().__init__(members, cls)
        # numba hashes and prints types all the time, so the name is short, and it is the key.
        whole = f"{cls.__module__}.{cls.__qualname__}{cls._fields}{self.types}"
        self.name = f"{cls.__name__}_{hashlib.sha256(whole.encode()).hexdigest()[:16]}"

    @property
    def key(self) -> Any:
        return self.name


@register_model(Bundle)
class _BundleModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Bundle) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


def by_reference(kind: Any) -> Any:
    """The type with a `Bundle` for each named tuple in it."""
    if isinstance(kind, Bundle) or not isinstance(kind, types.BaseTuple):
        return kind
    members = [by_reference(member) for member in kind]
    return Bundle(members, kind.instance_class) if hasattr(kind, "fields") else types.Tuple(members)


def _words(kind: Any) -> int:
    if isinstance(kind, types.Array):
        return int(5 + 2 * kind.ndim)  # numba's meminfo, parent, size, item size, data, shape and strides
    if isinstance(kind, types.BaseTuple):
        return sum(map(_words, kind))
    if not isinstance(kind, types.Integer | types.Float | types.Boolean | types.NoneType):
        raise TypeError(f"a kernel's named tuple holds a {kind}. Use arrays, numbers, None or tuples.")
    return 1


def _offsets(kind: Any, first: int) -> list[int]:
    return list(accumulate(map(_words, kind), initial=first))[:-1]


@unbox(Bundle)
def _unbox(kind: Bundle, value: Any, context: Any) -> Any:
    """The dispatcher has checked every member's type."""
    builder, python = context.builder, context.pyapi
    words = cgutils.alloca_once(builder, _WORD, size=_words(kind))

    def fill(member: Any, value: Any, offset: int) -> None:
        if isinstance(member, types.BaseTuple):
            for place, (inner, at) in enumerate(zip(member, _offsets(member, offset), strict=True)):
                fill(inner, python.tuple_getitem(value, place), at)
            return
        address = builder.gep(words, [_WORD(offset)])
        if isinstance(member, types.Array):
            python.numba_array_adaptor(value, builder.bitcast(address, python.voidptr))
        else:
            number = context.unbox(member, value)
            builder.store(number.value, builder.bitcast(address, number.value.type.as_pointer()))

    fill(kind, value, 0)
    # LLVM must not take these stores for dead, though it sees no load; see `_load`.
    builder.asm(ir.FunctionType(ir.VoidType(), [words.type]), "", "r,~{memory}", [words], side_effect=True)
    return NativeValue(words, is_error=python.c_api_error())


def _load(builder: Any, words: Any, offset: int, kind: Any) -> Any:
    """The words never change, so to the optimiser this is a pure function, which it may move at will.

    `libraries.py` makes it a load at the very end. As a load, LLVM would search far for what may change it.
    """
    name = f"{LOAD}{'pointer' if isinstance(kind, ir.PointerType) else kind}"
    returned = cgutils.voidptr_t if isinstance(kind, ir.PointerType) else kind
    load = cgutils.get_or_insert_function(builder.module, ir.FunctionType(returned, [words.type]), name)
    set.update(load.attributes, ("readnone", "nounwind", "willreturn", "speculatable"))
    return builder.bitcast(builder.call(load, [builder.gep(words, [_WORD(offset)], inbounds=True)]), kind)


def _array_reader(context: Any, module: Any, kind: Any) -> Any:
    """A function from an array's words to the array, so that its instructions are written out only once."""
    array = context.get_value_type(kind)
    signature = ir.FunctionType(array, [_WORD.as_pointer()])
    reader = cgutils.get_or_insert_function(module, signature, f"laplacer.read.{kind.dtype}.{kind.ndim}")
    if reader.is_declaration:
        reader.linkage = "linkonce_odr"
        reader.attributes.add("alwaysinline")
        builder, value = ir.IRBuilder(reader.append_basic_block()), array(None)
        axes = [[field, axis] for field in (5, 6) for axis in range(kind.ndim)]
        for offset, place in enumerate([[2], [3], [4], *axes], 2):
            word = _load(builder, reader.args[0], offset, array.elements[4] if offset == 4 else _WORD)
            value = builder.insert_value(value, word, place)
        builder.ret(value)
    return reader


def _read(context: Any, builder: Any, kind: Any, words: Any, offset: int) -> Any:
    if isinstance(kind, Bundle | types.Array):
        own = builder.gep(words, [_WORD(offset)], inbounds=True)
        is_array = isinstance(kind, types.Array)
        return builder.call(_array_reader(context, builder.module, kind), [own]) if is_array else own
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, _offsets(kind, offset), strict=True)
        return context.make_tuple(builder, kind, [_read(context, builder, m, words, at) for m, at in members])
    return _load(builder, words, offset, context.get_value_type(kind))


def _member(context: Any, builder: Any, kind: Bundle, words: Any, place: int) -> Any:
    return _read(context, builder, kind[place], words, _offsets(kind, 0)[place])


@lower_getattr_generic(Bundle)
def _by_name(context: Any, builder: Any, kind: Bundle, words: Any, name: str) -> Any:
    return _member(context, builder, kind, words, kind.fields.index(name))


@lower_builtin("static_getitem", Bundle, types.IntegerLiteral)
def _by_place(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _member(context, builder, signature.args[0], *args)
