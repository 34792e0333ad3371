_target_: laplacer.placers.LpcaGat
