_target_: laplacer.placers.Single
