"""Reading modules and arrays in every form, and writing them."""
