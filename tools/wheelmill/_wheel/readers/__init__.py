"""One reader for each format that a wheel holds."""
