import os
import re
import signal
from functools import cache
from pathlib import Path

from hypothesis import HealthCheck, settings

# JAX is only a peer here, and need not look for accelerators.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

# A job in the background inherits a SIGINT that is ignored, and tests of Ctrl-C would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded, so that a run can be repeated. HYPOTHESIS_PROFILE=long searches further, unseeded.
COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=60, **COMMON)
settings.register_profile("long", max_examples=3000, **COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(items):
    """Marks the tests that meet JAX or XLA, which CI runs beside the newest of those too."""
    meets_jax = cache(lambda path: re.search(r"jax|engine=xla|=stablehlo", path.read_text()))
    for item in items:
        lit_test = getattr(item, "callspec", None) and item.callspec.params.get("lit_test")
        if meets_jax(Path(__file__).parents[1] / "filecheck" / lit_test if lit_test else item.path):
            item.add_marker("jax")
