"""Running a strategy on PyTorch's own engines: `fully_shard`, DTensor, pipeline schedules and checkpoints.

The model's own code runs. A trace of its twin on the meta device says how to cut the batch and the model.
"""
