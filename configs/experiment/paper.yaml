about: On six models, six encoders in Placeto's loop, and then the full placer against its rivals.

# A chain gains nothing from placement while it fits on one device, so the first four get half of that memory.
# The other two get room for the whole model, so that one device is a rival.
graphs:
  resnet50: {memory_share: 0.5}
  nmt: {memory_share: 0.5}
  vgg16: {memory_share: 0.5}
  inception_v3: {memory_share: 0.5}
  nasnet: {memory_share: 1.25}
  pnasnet: {memory_share: 1.25}
clusters: [4xV100-pcie]
groups: 64  # an episode's cost grows with the square, and the policies must have time to converge
also_score: [dataflow]
seeds: 3
budgets:
  - title: Encoders in Placeto's loop
    seconds: 30
    without: [placeto_untrained, graphsage_untrained, pgnn_untrained, single, heft, heft_contention, anneal,
              lpca_gat_untrained, lpca_gat_unrefined, lpca_gat, lpca_gat_full]
  - title: Encoders in Placeto's loop
    episodes: 3200
    seconds: 600  # only a cap, which a slow machine should not meet either
    without: [lpca_gat_untrained, lpca_gat_unrefined, lpca_gat, lpca_gat_full]
  - title: Placers on the whole graph
    seconds: 5
    groups: all
    reorder: true
    without: [graphsage, pgnn, placeto_gat, placeto_lpca, placeto_lpca_gat,
              placeto_untrained, graphsage_untrained, pgnn_untrained]

baseline: placeto
methods:
  placeto: {versus: [random, placeto_untrained]}
  graphsage: {versus: [random, graphsage_untrained]}
  pgnn: {versus: [random, pgnn_untrained]}
  placeto_gat: {placer: placeto, settings: {encoder: gat}}
  placeto_lpca: {placer: placeto, settings: {encoder: lpca}}
  placeto_lpca_gat: {placer: placeto, settings: {encoder: lpca_gat}, versus: [placeto_gat, placeto_lpca]}
  placeto_untrained: {placer: placeto, settings: {learn: false}, graphs: [resnet50]}
  graphsage_untrained: {placer: graphsage, settings: {learn: false}, graphs: [resnet50]}
  pgnn_untrained: {placer: pgnn, settings: {learn: false}, graphs: [resnet50]}
  single: {}
  random: {}
  heft: {}
  heft_contention: {}
  anneal: {}
  # From the decoder with fresh weights and no learning, to the default placer with the shipped policy.
  lpca_gat_untrained:
    placer: lpca_gat
    settings: {pretrained: false, refine: false, learn: false}
  lpca_gat_unrefined:
    placer: lpca_gat
    settings: {pretrained: false, refine: false}
    versus: [lpca_gat_untrained, [heft, heft_contention], anneal]
  lpca_gat:
    settings: {pretrained: false}
    versus: [anneal]
  lpca_gat_full:
    placer: lpca_gat
    versus: [single, random, [heft, heft_contention], anneal]
