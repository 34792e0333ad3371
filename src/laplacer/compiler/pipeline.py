"""numba's passes, less those for Python that kernels do not use: closures, `with`, `raise`, whole arrays."""

from functools import cache
from typing import Any

from numba.core import typed_passes as typed
from numba.core import untyped_passes as untyped
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import PassManager, register_pass

from laplacer.compiler.elements import ElementLower
from laplacer.compiler.libraries import KernelLibrary, PartLibrary


@register_pass(mutates_CFG=False, analysis_only=False)
class _Lowering(typed.NativeLowering):
    _name = "laplacer_lowering"
    lowering_class = ElementLower


_PASSES = (
    untyped.TranslateByteCode,
    untyped.FixupArgs,
    untyped.IRProcessing,
    untyped.GenericRewrites,
    untyped.DeadBranchPrune,
    untyped.ReconstructSSA,
    typed.NopythonTypeInference,
    typed.PreLowerStripPhis,
    typed.IRLegalization,
    _Lowering,
    typed.NoPythonBackend,
)


@cache
class _RememberedTypes:
    """numba tries every overload of `+` or `[]` at each use, and again in each round of its inference."""

    def __init__(self, context: Any) -> None:
        self._context, self._calls = context, dict[Any, Any]()
        self.resolve_setitem = cache(context.resolve_setitem)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        key = function, tuple(args), tuple(dict(keywords).items())
        if key not in self._calls:
            self._calls[key] = self._context.resolve_function_type(function, args, keywords)
        return self._calls[key]


class KernelCompiler(CompilerBase):
    """Compiles a kernel to machine code, or a part only as far as LLVM's intermediate code."""

    def define_pipelines(self) -> list[Any]:
        state, passes = self.state, PassManager("kernel")
        kind = PartLibrary if state.flags.no_compile else KernelLibrary
        state.library = kind(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        state.typingctx = _RememberedTypes(state.typingctx)
        for one in _PASSES:
            passes.add_pass(one, one.name())
        passes.finalize()
        return [passes]
