_target_: laplacer.placers.PlacetoGraphSAGE
