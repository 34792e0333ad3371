"""List scheduling: one loop (`loop`) that fills a `PartialSchedule`, and the rules by which it chooses."""
