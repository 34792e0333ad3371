"""The search for a strategy: `options` lists what is open, `stages` fits one, and `search` ranks them."""
