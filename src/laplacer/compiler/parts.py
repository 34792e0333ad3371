"""The parts of kernels. Each stays a plain function, which numba learns to call from a kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from laplacer.compiler.pipeline import KernelCompiler


def as_part(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    @cache
    def compiled(args: tuple[Any, ...]) -> Any:
        flags, contexts = Flags(), (cpu_target.typing_context, cpu_target.target_context)
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = True
        result = compile_extra(*contexts, function, args, None, flags, {}, pipeline_class=KernelCompiler)
        if not flags.forceinline:
            result.library.get_function(result.fndesc.llvm_func_name).add_function_attribute("noinline")
        return result

    def type_call(_: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return None if keywords else compiled(tuple(map(_widened, args))).signature

    def write_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, args)

    template = type(function.__name__, (AbstractTemplate,), {"key": function, "generic": type_call})
    infer_global(function, types.Function(template))
    lower_builtin(function, types.VarArg(types.Any))(write_call)
    return function


def _widened(kind: Any) -> Any:
    """One compilation serves constants, and integers of any width. LLVM narrows them again as it inlines."""
    kind = types.unliteral(kind)
    return types.int64 if isinstance(kind, types.Integer) and kind.bitwidth < 64 else kind
