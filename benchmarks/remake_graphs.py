"""Trace the bundled graphs again. Image models need the `timm` extra, and transformers the `hf` extra."""

import argparse

import numpy as np

from laplacer.sources.bundle import IMAGE_MODELS, bundled_example, bundled_graphs, files_of, load_bundled
from laplacer.sources.options import Options


def check_other_batch_size(name, training):
    """The shipped file must predict a trace at another batch size."""
    options = Options(batch_size=6, training=training)
    predicted, (traced, _) = load_bundled(name, options), bundled_example(name, options).trace()
    assert predicted.fingerprint == traced.fingerprint, f"{name}: sizes are not linear in the batch"
    np.testing.assert_allclose(predicted.flops, traced.flops)
    np.testing.assert_allclose(predicted.bytes_moved, traced.bytes_moved)
    assert predicted.op_sizes == traced.op_sizes, f"{name}: resizing does not give the traced sizes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=bundled_graphs())
    for name in parser.parse_args().names:
        for path, options in files_of(name).items():
            graph, _ = bundled_example(name, options).trace()
            graph.save(path)
            print(f"{path.name}: {graph}, no formula for {graph.info['ops_without_formula']}", flush=True)
        if name in IMAGE_MODELS:
            check_other_batch_size(name, training=True)
            check_other_batch_size(name, training=False)


if __name__ == "__main__":
    main()
