"""Text for people: costs, differences, and arrays in brief."""
