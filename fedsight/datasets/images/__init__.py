"""Finding image files, and decoding them as a person would see them."""
