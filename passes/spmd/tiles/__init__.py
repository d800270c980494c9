"""Which device holds which part of an array: axes, tilings, and how modules spell them."""
