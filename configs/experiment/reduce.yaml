about: Simulated gain of k-nomial and hierarchical trees, and of a ring, over the binomial tree.

kind: reduce
collective: reduce
ranks: [16, 64, 200, 1024]
sizes: [8 B, 1 KiB, 32 KiB, 1 MiB, 32 MiB]
# block fills each host before the next; cyclic deals the ranks to the hosts in turn.
mappings: [block, cyclic]

# Hosts of the 8xA100-nvlink preset on the two-host preset's network.
source: >-
  Links and latencies are NCCL's planning figures, as in the cluster presets. The overhead of 5 us
  is the presets' assumed kernel launch; 1 us stands for a sender that launches no kernel per message.
  Arithmetic is three passes over memory at the datasheet's rate. None is fitted to the paper's machine.
device: A100
ranks_per_host: 8
link: {bandwidth: 240 GB/s, latency: 8 us}
network: {bandwidth: 12 GB/s, latency: 20 us}
overheads: [5 us, 1 us]
