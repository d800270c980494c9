"""What the ops are made of: element types, shapes, literals, shardings and their spellings."""
