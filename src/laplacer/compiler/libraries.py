"""What LLVM does with parts and with kernels.

numba optimises every function three times and makes machine code of it, and does it all again inside each
caller. Here a part stays as it was written out, and a kernel is optimised once, with all its parts.
"""

from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary

from laplacer.compiler.bundles import LOAD

_LOAD_FUNCTION = """
define linkonce_odr {kind} @"{name}"(i64* %word) alwaysinline {{
  %address = bitcast i64* %word to {kind}*
  %value = load {kind}, {kind}* %address, !invariant.load !{{}}
  ret {kind} %value
}}
"""


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout


class PartLibrary(_Library):
    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        return self._final_module


class KernelLibrary(_Library):
    _linking_libraries: list[Any]

    def finalize(self) -> None:
        reached = list(dict.fromkeys(self._linking_libraries))
        for library in reached:
            if isinstance(library, PartLibrary):
                reached += [one for one in dict.fromkeys(library._linking_libraries) if one not in reached]
        # Of numba's own libraries, only what is already called gets linked. So they come last.
        self._linking_libraries = sorted(reached, key=lambda library: not isinstance(library, PartLibrary))
        self._exported = {function.name for function in self.get_defined_functions()}
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self.get_defined_functions():
            if function.name not in self._exported:
                function.linkage = "internal"
        # Unrolling, and the highest level, took a quarter longer and made no kernel faster.
        tuning = binding.create_pipeline_tuning_options()
        tuning.speed_level, tuning.loop_unrolling, tuning.loop_vectorization = 2, False, True
        builder = binding.create_pass_builder(self.codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)
        self._final_module.link_in(self._loads())
        inliner = binding.create_new_module_pass_manager()
        inliner.add_always_inliner_pass()
        inliner.run(self._final_module, builder)

    def _loads(self) -> Any:
        """The functions by which the kernel reads its bundles."""
        names = [function.name for function in self._final_module.functions if function.name.startswith(LOAD)]
        kinds = {name: name.removeprefix(LOAD).replace("pointer", "i8*") for name in names}
        module = binding.parse_assembly("".join(_LOAD_FUNCTION.format(name=n, kind=kinds[n]) for n in names))
        module.triple, module.data_layout = self._final_module.triple, self._final_module.data_layout
        return module
