defaults: [paper, _self_]

about: A small `paper`, to see that everything runs. No policy gets the time to converge.

graphs: {nmt: false, vgg16: false, nasnet: false, pnasnet: false}
seeds: 2
budgets:
  - {seconds: 2}
  - {episodes: 8, seconds: 10, seeds: 1, without: [lpca_gat, lpca_gat_full, lpca_gat_untrained]}
methods:
  placeto_untrained: false
  graphsage_untrained: false
  pgnn_untrained: false
