"""Where the commands start. It imports nothing heavy, so Ctrl-C is quiet from the first moment."""

from __future__ import annotations

import gc
import importlib
from functools import partial


def _launch(command: str) -> int:
    try:
        # What the imports make lives to the end, so the collector need never look at it.
        gc.disable()
        main = importlib.import_module(f"{__package__}.{command}").main
        gc.freeze()
        gc.enable()
        status: int = main()
    except KeyboardInterrupt:
        return 130
    gc.freeze()  # Spares a last collection of the whole module.
    return status


diff, opt, reduce, run = (partial(_launch, name) for name in ("diff", "opt", "reduce", "run"))
