"""The passes on shardings. SPMD: a single program that each device runs on its own data."""
