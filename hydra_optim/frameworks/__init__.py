"""Lightning and transformers: building when they ask for an optimizer, and telling a run what happens."""
