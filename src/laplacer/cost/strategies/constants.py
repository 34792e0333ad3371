"""What the engines add to the ops' own times. These three figures are fitted."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from laplacer.problem.yaml_files import read_yaml

CONSTANTS_FILE = Path(__file__).with_name("constants.yaml")


class Constants(NamedTuple):
    linear_seconds: float  # the host's least time for each linear layer of a block, in one pass
    overlap_power: float  # a pass takes this norm of the host's time and the device's
    interference: float  # the share of a collective's time that the kernels beside it lose


@cache
def fitted_constants() -> Constants:
    return Constants(**{name: float(value) for name, value in read_yaml(CONSTANTS_FILE).items()})
