about: The LPCA-GAT comparison on six models, at equal seconds and at equal episodes.

# A chain gains nothing from placement while it fits on one device, so these four get half of that memory.
graphs:
  resnet50: {memory_share: 0.5}
  nmt: {memory_share: 0.5}
  vgg16: {memory_share: 0.5}
  inception_v3: {memory_share: 0.5}
  nasnet: {}
  pnasnet: {}
clusters: [4xV100-pcie]
groups: 100  # so that the step-by-step rivals get enough episodes to learn
also_score: [dataflow]
seeds: 5
budgets:
  - {seconds: 5}
  - {episodes: 20, seconds: 30, seeds: 2, methods: [placeto, graphsage, pgnn, lpca_gat_unrefined]}

baseline: placeto
methods:
  placeto: {versus: [placeto_untrained]}
  graphsage: {versus: [graphsage_untrained]}
  pgnn: {versus: [pgnn_untrained]}
  lpca_gat_unrefined:
    placer: lpca_gat
    settings: {pretrained: false, refine: false}
    versus: [graphsage, pgnn, lpca_gat_untrained, heft, anneal]
  lpca_gat:
    settings: {pretrained: false}
    versus: [heft, anneal]
  lpca_gat_full:
    placer: lpca_gat
    settings: {pretrained: false}
    groups: all
    versus: [lpca_gat]
  lpca_gat_untrained:
    placer: lpca_gat
    settings: {pretrained: false, refine: false, learn: false}
  placeto_untrained: {placer: placeto, settings: {learn: false}, graphs: [resnet50, nasnet]}
  graphsage_untrained: {placer: graphsage, settings: {learn: false}, graphs: [resnet50, nasnet]}
  pgnn_untrained: {placer: pgnn, settings: {learn: false}, graphs: [resnet50, nasnet]}
  random: {}
  heft: {}
  anneal: {}
