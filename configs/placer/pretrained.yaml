_target_: laplacer.placers.Pretrained
