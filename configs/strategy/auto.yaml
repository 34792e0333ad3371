# Every field is searched, unless it is given, as in strategy.tensor=2.
_target_: laplacer.Strategy
