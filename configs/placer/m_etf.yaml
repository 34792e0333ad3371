_target_: laplacer.placers.MEtf
