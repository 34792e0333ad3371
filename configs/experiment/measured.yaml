defaults: [quick, _self_]

about: The placers of `paper` on a folder of PipeDream profiles. Needs data=<that folder>.

graphs:
  resnet50: false
  inception_v3: false
  profiles: {find: "**/graph.txt", memory_share: 0.7}
groups: all
seeds: 3
budgets:
  - {seconds: 1.8, reorder: true}
baseline: anneal
methods:
  placeto_gat: false
  placeto_lpca: false
  placeto_lpca_gat: false
