"""Prints the seconds from a module's text to its first result. Its input is a pickle."""

import pickle
import sys
import time

from hlo_dialect import compile, parse

text, arguments = pickle.load(sys.stdin.buffer)
started = time.perf_counter()
compile(parse(text))(*arguments)
print(time.perf_counter() - started)
