"""The parts of kernels. Each stays a plain function, which numba knows how to call from compiled code."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from laplacer.jit.libraries import PartLibrary
from laplacer.jit.stamps import note_source

OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def as_part(function: Callable[..., Any], is_inlined: bool) -> Any:
    @cache
    def compiled(args: tuple[Any, ...]) -> Any:
        flags, context = compiler.Flags(), cpu_target.target_context
        options = OPTIONS | {"forceinline": is_inlined, "no_cpython_wrapper": True}
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        library = PartLibrary(context.codegen(), function.__qualname__)
        return compiler.compile_extra(context.typing_context, context, function, args, None, flags, {}, library)

    class _Template(AbstractTemplate):
        key = function

        def generic(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return None if keywords else compiled(tuple(map(_widened, args))).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def _call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, args)

    infer_global(function, types.Function(_Template))
    note_source(function)
    return function


def _widened(kind: Any) -> Any:
    """One compilation serves constants, and integers of any width. LLVM narrows them again as it inlines."""
    kind = types.unliteral(kind)
    return types.int64 if isinstance(kind, types.Integer) and kind.bitwidth < 64 else kind
