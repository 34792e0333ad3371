_target_: laplacer.cost.MaxLoad
_partial_: true
