_target_: laplacer.placers.MTopo
