defaults: [quick, _self_]

about: The quick comparison, with a placer of your own.
methods:
  hill_climb:
    placer: {_target_: own_placer.HillClimb, moves: 2}
    versus: [anneal, lpca_gat]
