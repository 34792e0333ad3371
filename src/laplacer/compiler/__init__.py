"""What stands behind `jit.py`: the cache of kernels, and a short way through numba's compiler.

`cache.py` and `stamps.py` serve every release of numba. The other files are for loops over arrays that
allocate nothing, and build on numba's internals.
"""
