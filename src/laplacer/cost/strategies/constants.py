"""What a large job adds to the ops' own times. These figures are fitted."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from laplacer.problem.yaml_files import read_yaml

CONSTANTS_FILE = Path(__file__).with_name("constants.yaml")


class Constants(NamedTuple):
    linear_seconds: float  # the host's least time for each linear layer of a block, in one pass
    # Op times come from short runs on one GPU. Several Hopper GPUs that train together take this much longer.
    hopper_slowdown: float


@cache
def fitted_constants() -> Constants:
    return Constants(**{name: float(value) for name, value in read_yaml(CONSTANTS_FILE).items()})
