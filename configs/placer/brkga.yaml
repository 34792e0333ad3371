_target_: laplacer.placers.Brkga
