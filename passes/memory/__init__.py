"""Which values share a buffer under XLA's rules, and the copies that this takes."""
