_target_: laplacer.placers.Anneal
