"""A short way through numba's compiler, for kernels: loops over arrays that allocate nothing.

After a new release of numba, add it to `LEAN_RELEASES` and run the tests and benchmarks/start_up.py.
"""
