"""Rules that XLA has, and that are not exact."""

from dataclasses import dataclass

import hlo_dialect as hlo
from hlo_dialect import matchers as m

x, c, d = m.variables("x c d")

WRONG_RULES = {
    "log_of_exp": hlo.rule(m.log(m.exponential(x)))(lambda op, b, x: x),
    "times_zero": hlo.rule(m.multiply(m.anything, m.constant(0)))(
        lambda op, b: b.full(op.shape, 0)
    ),
    "plus_zero": hlo.rule(m.add(x, m.constant(0)))(lambda op, b, x: x),
    "root_of_square": hlo.rule(m.sqrt(m.multiply(x, x)))(lambda op, b, x: b.abs(x)),
    "two_sums": hlo.rule(m.add(m.add(x, m.constant(c)), m.constant(d)))(
        lambda op, b, x, c, d: b.add(x, b.full(op.shape, c + d))
    ),
    "round_trip": hlo.rule(m.convert(m.convert(x)))(lambda op, b, x: b.cast(x, op.shape.element)),
    "successor": hlo.rule(m.compare(m.add(x, m.constant(1)), x, direction="GT"))(
        lambda op, b, x: b.full(op.shape, True)
    ),
}


@dataclass(frozen=True)
class Planted(hlo.PatternPass):
    name = "planted"

    rule: str = "plus_zero"

    def patterns(self):
        return [WRONG_RULES[self.rule]]
