_target_: laplacer.placers.HeftContention
