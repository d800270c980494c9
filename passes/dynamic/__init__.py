"""Dynamic dimensions: finding their sizes, and padding them away."""
