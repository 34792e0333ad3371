_target_: laplacer.cost.DataflowSimulator
_partial_: true
