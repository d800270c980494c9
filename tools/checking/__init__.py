"""Whether results agree, and which pass or instruction is at fault if not."""
