"""Programs that run outside wheelmill, and import none of it."""
