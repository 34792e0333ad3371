"""The fused layers against PyG's: aten calls and the time of a training step, on one CPU thread."""

from unittest.mock import patch

import plain_numba
import torch
from common import best_seconds, options, table, write_result
from torch_geometric.nn import GATConv, HeteroConv, RGCNConv

from laplacer.nn import FusedHeteroGAT, FusedRGCN

UNEQUAL = {"a": 2000, "b": 1000, "c": 400, "d": 100}
HEADS = 4


def random_edges(sizes, counts):
    names = list(sizes)
    edges = {}
    for r, count in enumerate(counts):
        source, target = names[r % len(names)], names[(r + r // len(names) + 1) % len(names)]
        edges[source, f"r{r}", target] = torch.stack(
            [torch.randint(sizes[end], (count,)) for end in (source, target)]
        )
    return edges


def uneven_counts(relations, edges=24_000):
    """Relations of 3, 2, 1 and 0 shares in turn: the same number of edges in all, some relations empty."""
    return [edges * (3 - r % 4) * 2 // (3 * relations) for r in range(relations)]


def training_step(layer, *inputs, **named):
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3, foreach=True)

    def step():
        optimizer.zero_grad()
        out = layer(*inputs, **named)
        rows = torch.cat(list(out.values())) if isinstance(out, dict) else out
        rows.square().mean().backward()
        optimizer.step()

    return step


def aten_calls(step):
    """Those made by the step itself, and not by another aten call."""
    with torch.profiler.profile() as profile:
        step()
    calls = [event for event in profile.events() if event.name.startswith("aten::")]
    return sum(not (call.cpu_parent and call.cpu_parent.name.startswith("aten::")) for call in calls)


def hetero_conv(edges, width, edge_dim=None):
    return HeteroConv(
        {
            kind: GATConv(width, width // HEADS, HEADS, add_self_loops=False, edge_dim=edge_dim)
            for kind in edges
        }
    )


def gat_steps(x, edges, width):
    conv = hetero_conv(edges, width)
    fused = FusedHeteroGAT.from_pyg(conv)
    torch.testing.assert_close(fused(x, edges), conv(x, edges))
    return training_step(conv, x, edges), training_step(fused, x, edges)


def rgcn_steps(x, edges, width):
    conv = RGCNConv(width, width, len(edges))
    fused = FusedRGCN.from_pyg(conv, (list(x), list(edges)))
    first = dict(zip(x, torch.tensor([0, *UNEQUAL.values()]).cumsum(0), strict=False))
    flat = torch.cat([part + torch.tensor([[first[s]], [first[t]]]) for (s, _, t), part in edges.items()], 1)
    edge_type = torch.repeat_interleave(torch.tensor([part.shape[1] for part in edges.values()]))
    matrix = fused.pack(x).detach().requires_grad_()
    torch.testing.assert_close(fused.pack(fused(x, edges)), conv(matrix, flat, edge_type))
    return training_step(conv, matrix, flat, edge_type), training_step(fused, x, edges)


def compare(name, make_steps, width, relations):
    x = {kind: torch.randn(size, width, requires_grad=True) for kind, size in UNEQUAL.items()}
    steps = make_steps(x, random_edges(UNEQUAL, uneven_counts(relations)), width)
    theirs, ours = (best_seconds(step) for step in steps)
    times = [f"{1e3 * theirs:.1f}", f"{1e3 * ours:.1f}", f"{theirs / ours:.1f}×"]
    return [name, width, relations, *map(aten_calls, steps), *times]


def encoder_rows():
    sizes = {"a": 1500, "b": 1000}
    edges = random_edges(sizes, [1500] * 8)
    x = {kind: torch.randn(size, 32, requires_grad=True) for kind, size in sizes.items()}
    attr = {kind: torch.randn(1500, 2) for kind in edges}
    conv = hetero_conv(edges, 32, edge_dim=2)
    fused = FusedHeteroGAT.from_pyg(conv)
    index = fused.prepare(sizes, edges)
    packed = (fused.pack(x).detach().requires_grad_(), index, fused.pack_edges(attr, index))
    calls = {
        "forward": (lambda: conv(x, edges, attr), lambda: fused(*packed)),
        "training step": (training_step(conv, x, edges, attr), training_step(fused, *packed)),
    }
    for name, pair in calls.items():
        theirs, ours = (best_seconds(call, 20) for call in pair)
        yield [name, f"{1e3 * theirs:.1f}", f"{1e3 * ours:.1f}", f"{theirs / ours:.1f}×"]


def llvm_row(name, sizes, edges, width, plain):
    layer = FusedHeteroGAT.from_pyg(hetero_conv(edges, width))
    inputs = torch.randn(sum(sizes.values()), width, requires_grad=True), layer.prepare(sizes, edges)
    expected = layer(*inputs)
    with plain:
        torch.testing.assert_close(layer(*inputs), expected)
    jobs = (lambda: layer(*inputs), training_step(layer, *inputs))
    times = [plain_numba.best_cpu_seconds(job, plain, 25) for job in jobs]
    return [name, width, *(f"{theirs / ours:.2f}×" for ours, theirs in times)]


def llvm_section():
    plain, rows = patch("laplacer.nn.fused.ops.kernels", plain_numba.attention_kernels()), []
    for count in (150, 1500):
        sizes = {"a": count, "b": count * 2 // 3}
        name = f"{sum(sizes.values()):,} nodes, 8 relations"
        rows.append(llvm_row(name, sizes, random_edges(sizes, [count] * 8), 32, plain))
    edges = random_edges(UNEQUAL, uneven_counts(16))
    rows += [llvm_row("3,500 nodes, 16 relations", UNEQUAL, edges, width, plain) for width in (12, 68, 256)]
    return (
        plain_numba.HEADING,
        "The speed-up of the whole GAT layer from `simd.py`, over plain loops that numba vectorises itself. "
        "The index is prepared. CPU time on one thread, best of 25. "
        "`--llvm-only` measures this section alone.",
        table(["graph", "width", "forward", "training step"], rows),
    )


def main():
    parser = options(__doc__)
    parser.add_argument("--llvm-only", **plain_numba.OPTION)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.llvm_only:
        plain_numba.replace_section("hifuse", *llvm_section())
        return
    layers = [("GAT", gat_steps, width) for width in (12, 32, 68, 100, 256, 520)] + [("RGCN", rgcn_steps, 32)]
    rows = [compare(*layer, relations) for layer in layers for relations in (4, 16, 64)]
    times = ["PyG, ms", "fused, ms", "speed-up"]
    write_result(
        "hifuse",
        "Fused heterogeneous layers",
        "One thread, float32. A training step is forward, backward and an SGD update; the fused layer's "
        "includes building its index. Types of 2,000, 1,000, 400 and 100 nodes; 24,000 random edges in "
        "relations of unequal size, a quarter of them empty. GAT has 4 heads and faces "
        "`HeteroConv(GATConv)`; RGCN faces `RGCNConv`. Best of 5. "
        "Targets for GAT: the same calls throughout, 2.4× at 64 relations, 1× at 4.",
        table(["layer", "width", "relations", "PyG's aten calls", "fused aten calls", *times], rows),
        "At the placement encoder's size, with a prepared index and the contiguous matrix: 2,500 nodes of "
        "2 types, 12,000 random edges in 8 relations, 2 edge features, width 32, 4 heads. Best of 20.",
        table(["call", *times], list(encoder_rows())),
        *llvm_section(),
    )


if __name__ == "__main__":
    main()
