_target_: laplacer.cost.Simulator
_partial_: true
