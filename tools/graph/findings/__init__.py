"""What the analyses tell of a module, said of the instructions in its listing."""
