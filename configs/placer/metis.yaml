_target_: laplacer.placers.Metis
