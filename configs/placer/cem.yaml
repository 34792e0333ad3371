_target_: laplacer.placers.CrossEntropy
