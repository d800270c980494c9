"""The largest inputs that are accepted. docs/limits.md gives the reasons."""

MAX_TEXT_BYTES = 1 << 30
MAX_NESTING = 64
MAX_OPS = 5_000_000
MAX_ELEMENTS = (1 << 63) - 1
MAX_SPLAT_BYTES = 1 << 30
MAX_DEVICES = 1 << 20
# NumPy's, so it holds only for running.
MAX_RANK = 64
# Each simulated device is a thread.
MAX_SIMULATED_DEVICES = 1 << 12
