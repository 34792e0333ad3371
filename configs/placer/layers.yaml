_target_: laplacer.placers.Layers
