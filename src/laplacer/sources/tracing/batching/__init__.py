"""Where the batch lies in a traced program, and whether splitting it changes the result."""
