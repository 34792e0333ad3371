_target_: laplacer.placers.PlacetoPGNN
