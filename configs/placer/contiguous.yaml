_target_: laplacer.placers.Contiguous
