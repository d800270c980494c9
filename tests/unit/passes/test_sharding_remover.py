import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import after_passes, entry_module, opcodes

import hlo_dialect as hlo


def marked(target, result="f32[4]"):
    return entry_module(f"""x = f32[4] parameter(0)
        fine = f32[4] custom-call(x), custom_call_target="Sharding", sharding={{replicated}}
        m = {result} custom-call(fine), custom_call_target="{target}"
        ROOT r = {result} negate(m)""")


@pytest.mark.parametrize("target", ["Sharding", "SPMDShardToFullShape", "SPMDFullToShardShape"])
def test_removal_is_reported_once(target):
    module = marked(target)
    assert opcodes(after_passes(module, "sharding-remover")) == ["negate"]
    assert hlo.run_passes(module, "sharding-remover")
    assert not hlo.run_passes(module, "sharding_remover")


def test_a_refusal_leaves_the_module_whole():
    module = marked("SPMDFullToShardShape", "f32[2]")
    before = hlo.to_hlo_text(module)
    with pytest.raises(hlo.HloError, match=r"%m .* several devices"):
        hlo.run_passes(module, "sharding-remover")
    assert hlo.to_hlo_text(module) == before


def test_what_jax_emits_today():
    mesh, rows = Mesh(jax.devices()[:1], ["rows"]), PartitionSpec("rows")

    def function(x):
        x = jax.lax.with_sharding_constraint(x * 2, NamedSharding(mesh, rows))
        return jax.shard_map(lambda part: part + 1, mesh=mesh, in_specs=rows, out_specs=rows)(x)

    x = np.arange(4, dtype=np.float32)
    lowered = jax.jit(function, out_shardings=NamedSharding(mesh, rows)).lower(x)
    module = hlo.parse(lowered.as_text("hlo"))
    assert "custom-call" in opcodes(module)
    removed = after_passes(module, "sharding-remover", x)
    assert "custom-call" not in opcodes(removed)
    np.testing.assert_array_equal(hlo.evaluate(removed, x), 2 * x + 1)
