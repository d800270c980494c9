"""What the installed XLA has. The tests run beside the oldest that we allow, and the newest."""

import pytest
from jaxlib import _hlo

IS_NEW_XLA = hasattr(_hlo.HloOpcode, "kFma")
needs_new_xla = pytest.mark.skipif(not IS_NEW_XLA, reason="needs jaxlib 0.12")
