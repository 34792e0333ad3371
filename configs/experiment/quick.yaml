defaults: [paper, _self_]

about: A small `paper`, to see that everything runs. The rivals get too little time to learn.

graphs: {nmt: false, vgg16: false, nasnet: false, pnasnet: false}
seeds: 2
budgets:
  - {seconds: 2}
  - {episodes: 8, seconds: 10, seeds: 1, methods: [placeto, graphsage, pgnn, lpca_gat_unrefined]}
methods:
  placeto: {versus: []}
  graphsage: {versus: []}
  pgnn: {versus: []}
  placeto_untrained: false
  graphsage_untrained: false
  pgnn_untrained: false
