_target_: laplacer.placers.RandomSearch
