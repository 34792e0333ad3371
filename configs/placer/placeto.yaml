_target_: laplacer.placers.Placeto
