about: Predicted against published times and peak memory of real GPUs.

kind: fidelity
# Only the measurements of these sources, such as [timm_eager, aic]. The tables list them.
sources: null
# The share of image models to trace. All of them take most of an hour.
share: 1.0
# A folder that keeps traced graphs for the next run. Empty it when a library or the tracer changes.
cache: null
