"""Charts of saved results. Each module has `entries(document)` and `draw(entries, card, path)`."""
