_target_: laplacer.placers.Heft
