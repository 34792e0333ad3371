_target_: laplacer.placers.Exact
