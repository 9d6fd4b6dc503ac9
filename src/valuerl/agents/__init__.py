"""Models, and the losses that train them."""
