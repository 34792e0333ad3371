"""Simulated against measured time and memory on one GPU, for the bundled models.

Writes results/gpu_accuracy.md, and each distinct op's times to results/gpu_ops.csv.gz.
"""

import argparse
import csv
import gc
import gzip
import io
import statistics
import time
from collections import defaultdict

import numpy as np
import torch
from common import RESULTS, table, write_result
from torch.utils._pytree import tree_map_only

import laplacer as lp
from laplacer.runtime import execution
from laplacer.runtime.profiling import with_measured_times
from laplacer.sources.bundle import bundled_example, bundled_graphs
from laplacer.sources.options import Options
from laplacer.sources.tracing.program import Ref

GIB = 2**30
FAMILIES = {  # by a part of the op's kind
    "products": ("mm",),
    "convolutions": ("convolution",),
    "attention": ("attention",),
    "norms and softmax": ("_norm", "softmax"),
    "pooling": ("pool",),
    "the rest": ("",),
}


def on_the_gpu(example):
    """Random weights and inputs: kernels run faster on zeros."""
    torch.manual_seed(0)
    model = example.model.to_empty(device="cuda")
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and tensor.dim() > 1:
            tensor.detach().normal_(std=tensor[0].numel() ** -0.5)
        else:
            tensor.detach().fill_(name.endswith(("weight", "running_var", "inv_freq")))

    def drawn(like):
        tensor = torch.empty_like(like, device="cuda")
        return tensor.normal_() if tensor.is_floating_point() else tensor.random_(1000)

    return model, *tree_map_only(torch.Tensor, drawn, (example.args, example.kwargs))


def step_seconds(step, repeats=7):
    """The median time until the GPU is done, and until the host has issued the last op."""
    done, issued = [], []
    for _ in range(2 + repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        step()
        issued.append(time.perf_counter() - began)
        torch.cuda.synchronize()
        done.append(time.perf_counter() - began)
    return statistics.median(done[2:]), statistics.median(issued[2:])


def peak_bytes(step, model, training):
    """The most that is allocated in a second step, with Adam's state and gradients already there."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0) if training else None
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        step()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return torch.cuda.max_memory_allocated()


class Labels(execution.Watcher):
    def before(self, task):
        self.label = torch.profiler.record_function(f"op {task.op.name}")
        self.label.__enter__()

    def after(self, task, tensors):
        self.label.__exit__(None, None, None)


def kernel_seconds(step):
    """The time in kernels: in all, and for each op of a placed model."""
    with execution.watched(Labels()), torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    host = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    labels = sorted((e.time_range.start, e.name[3:]) for e in host if e.name.startswith("op "))
    starts, by_op = np.array([start for start, _ in labels]), defaultdict(float)
    # By the clock and not by nesting, since attention's backward pass runs on autograd's thread.
    for event in host:
        if event.kernels and not event.is_user_annotation:
            name = labels[starts.searchsorted(event.time_range.start, "right") - 1][1] if labels else ""
            by_op[name] += sum(kernel.duration for kernel in event.kernels) * 1e-6
    return sum(by_op.values()), by_op


def describe(argument):
    if isinstance(argument, list | tuple):
        return f"[{' '.join(map(describe, argument))}]"
    layout = argument.layout if isinstance(argument, Ref) else argument
    if hasattr(layout, "stride"):
        shape, stride = ("x".join(map(str, sizes)) for sizes in (layout.shape, layout.stride))
        return f"{str(layout.dtype).removeprefix('torch.')}:{shape}/{stride}"
    return str(argument)


def distinct_ops(label, graph, program, simulated, measured):
    alike = defaultdict(list)
    for op in program.ops:
        if op.function:
            alike[op.kind, describe(op.args), bool(op.gradients)].append(op.name)
    for (kind, arguments, adds_gradient), names in alike.items():
        index = graph.op_index[names[0]]
        yield {
            "model": label,
            "kind": kind,
            "arguments": arguments,
            "adds_gradient": int(adds_gradient),
            "count": len(names),
            "flops": int(graph.flops[index]),
            "bytes": int(graph.bytes_moved[index]),
            "simulated_us": round(simulated[index] * 1e6, 2),
            "kernel_us": round(statistics.median(measured[name] for name in names) * 1e6, 2),
        }


def measure(name, dtype, cluster):
    example = bundled_example(name, Options(dtype=dtype))
    graph, program = example.trace()
    label, training = f"{name}, {dtype}", example.training
    plan = lp.place(graph, cluster, "single")
    profiled = lp.place(with_measured_times(graph, program, "cuda:0", repeats=3), cluster, "single")
    model, args, kwargs = on_the_gpu(example)

    def eager():
        with torch.set_grad_enabled(training):
            output = model(*args, **kwargs)
        if training:
            getattr(output, "loss", output).backward()

    placed = lp.apply(model, plan, ["cuda:0"])

    def planned():
        (placed.step if training else placed)(*args, **kwargs)

    row = {"model": label, "ops": graph.num_ops, "simulated": plan.step_time, "profiled": profiled.step_time}
    row["simulated peak"] = plan.peak_memory[0]
    for way, step in (("eager", eager), ("placed", planned)):
        row[way], row[f"{way} host"] = step_seconds(step)
        row[f"{way} kernels"], by_op = kernel_seconds(step)
        row[f"{way} peak"] = peak_bytes(step, model, training)
    timeline = lp.Simulator(graph, cluster).timeline(np.zeros(graph.num_groups, int))
    return row, list(distinct_ops(label, graph, program, timeline.finish - timeline.start, by_op))


def errors(rows, predicted, measured):
    ratios = np.array([row[predicted] / row[measured] for row in rows])
    return [
        predicted,
        measured,
        f"{np.abs(ratios - 1).mean():.0%}",
        f"{ratios.min():.2f} to {ratios.max():.2f}",
    ]


def by_family(ops):
    totals = defaultdict(lambda: np.zeros(2))
    for op in ops:
        family = next(name for name, parts in FAMILIES.items() if any(part in op["kind"] for part in parts))
        times = np.array([op["simulated_us"], op["kernel_us"]])
        totals[family, op["model"].endswith("32")] += op["count"] * times
    ratios = {key: f"{simulated / measured:.2f}" for key, (simulated, measured) in totals.items()}
    return [[family, *(ratios.get((family, full), "") for full in (True, False))] for family in FAMILIES]


def report(rows, ops):
    times = ["simulated", "profiled", "eager", "eager kernels", "placed", "placed kernels"]
    peaks = ["simulated peak", "eager peak", "placed peak"]
    pairs = [("simulated", "eager"), ("simulated", "eager kernels"), ("simulated", "placed")]
    pairs += [("profiled", "placed"), ("simulated peak", "eager peak"), ("simulated peak", "placed peak")]
    write_result(
        "gpu_accuracy",
        "Simulated against measured, on one GPU",
        "The bundled models at their bundled sizes, with random weights and PyTorch's default settings. "
        "`simulated` is the plan's figure from the datasheet, and `profiled` its figure after "
        "`laplacer profile` on this GPU. The others are measured: `eager` is plain PyTorch, and `placed` is "
        "`lp.apply` on one device. A step is forward and backward (for llama7b, forward), the median of 7. "
        "`kernels` is the time in kernels alone, from PyTorch's profiler. A peak is the most that PyTorch "
        "has allocated during a step and Adam's update.",
        table(["prediction", "measurement", "mean error", "ratio"], [errors(rows, *pair) for pair in pairs]),
        "## Step time, in ms\n\nThe last two columns are the host's time to issue a step, in µs an op. Where "
        "the kernels take longer, that includes waiting for room in the GPU's queue.",
        table(
            ["model", "ops", *times, "eager host", "placed host"],
            [
                [row["model"], row["ops"], *(f"{row[key] * 1e3:.1f}" for key in times)]
                + [f"{row[f'{way} host'] / row['ops'] * 1e6:.0f}" for way in ("eager", "placed")]
                for row in rows
            ],
        ),
        "## Peak memory, in GiB",
        table(
            ["model", *peaks], [[row["model"], *(f"{row[key] / GIB:.2f}" for key in peaks)] for row in rows]
        ),
        "## Ops\n\nSimulated time ÷ time in kernels, summed over the placed models. [gpu_ops.csv.gz]"
        "(gpu_ops.csv.gz) has each distinct op, with its tensors as `dtype:shape/strides`. Where "
        "`adds_gradient` is 1, the time includes adding the result to `.grad`.",
        table(["ops", "float32", "16-bit"], by_family(ops)),
        gpu=f"one {torch.cuda.get_device_name()}",
    )
    writer = csv.DictWriter(text := io.StringIO(), list(ops[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(ops)
    (RESULTS / "gpu_ops.csv.gz").write_bytes(gzip.compress(text.getvalue().encode(), mtime=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=bundled_graphs())
    parser.add_argument(
        "--cluster", default="local", help="a file with one device, for a GPU of no known kind"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a GPU, and torch sees none.\n")
    cluster, rows, ops = lp.load_cluster(options.cluster), [], []
    for name in options.names:
        for dtype in ["float16"] if name == "llama7b" else ["float32", "bfloat16"]:
            row, own = measure(name, dtype, cluster)
            rows.append(row)
            ops += own
            gc.collect()
            torch.cuda.empty_cache()
        report(rows, ops)  # after each model, so that a run that is stopped keeps its figures


if __name__ == "__main__":
    main()
