defaults: [quick, _self_]

about: The comparison of `paper` on a folder of PipeDream profiles. Needs data=<that folder>.

graphs:
  resnet50: false
  inception_v3: false
  profiles: {find: "**/graph.txt", memory_share: 0.7}
seeds: 3
budgets:
  - {seconds: 1.8}
