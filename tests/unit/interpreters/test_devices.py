"""Simulated devices, against values worked out with NumPy."""

import os
import signal
import threading

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, both_engines, opcodes, reducer

import hlo_dialect as hlo

X = np.arange(16, dtype="f4").reshape(4, 4) ** 2
REPLICAS, PARTITIONS, BOTH = (
    "replica_count=4",
    "num_partitions=4",
    "replica_count=2, num_partitions=2",
)
RING = "{{0,1},{1,2},{2,3},{3,0}}"


def module_of(body, heading=REPLICAS, computations=""):
    reducers = reducer("add") + reducer("subtract")
    return hlo.parse(
        f"HloModule m{', ' * bool(heading)}{heading}\n{reducers}{computations}\n"
        f"ENTRY main {{\nx = f32[4] parameter(0)\n{body}\n}}"
    )


@pytest.fixture(params=["reference", "native"])
def on_four(request):
    def run(module, *arguments, devices=4, **limits):
        if request.param == "reference":
            return hlo.evaluate(module, *arguments, devices=devices, **limits)
        return hlo.compile(module, devices=devices, **limits)(*arguments)

    return run


@pytest.mark.parametrize(
    ("heading", "settings", "groups"),
    [
        (REPLICAS, "replica_groups={}", [[0, 1, 2, 3]]),
        ("", "replica_groups={}", [[0, 1, 2, 3]]),
        (REPLICAS, "replica_groups={{3,0},{1,2}}", [[3, 0], [1, 2]]),
        (REPLICAS, "replica_groups=[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("", "replica_groups=mesh['a'=2,'b'=2] {'b','a'}", [[0, 2, 1, 3]]),
        (BOTH, "replica_groups={{1,0}}", [[2, 0], [3, 1]]),
        (BOTH, "channel_id=0, replica_groups={{1,0}}", [[2, 0], [3, 1]]),
        (BOTH, "channel_id=1, replica_groups={{1,0}}", [[2, 3, 0, 1]]),
        (BOTH, "channel_id=1, replica_groups={{0},{1}}", [[0, 1], [2, 3]]),
        (
            BOTH,
            "channel_id=1, use_global_device_ids=true, replica_groups={{0,3},{2,1}}",
            [[0, 3], [2, 1]],
        ),
    ],
)
def test_group_modes_and_spellings(on_four, heading, settings, groups):
    size = len(groups[0])
    module = module_of(
        f"""sum = f32[4] all-reduce(x), {settings}, to_apply=add
        all = f32[{4 * size}] all-gather(x), {settings}, dimensions={{0}}
        part = f32[{4 // size}] reduce-scatter(x), {settings}, dimensions={{0}}, to_apply=add
        ROOT r = tuple(sum, all, part)""",
        heading,
    )
    total, gathered, part = on_four(module, X)
    for group in groups:
        for seat, device in enumerate(group):
            assert_same(total[device], X[group].sum(0))
            assert_same(gathered[device], X[group].ravel())
            assert_same(part[device], X[group].sum(0).reshape(size, -1)[seat])


ZERO = 0 * X[0]
ONE_SLICE = "tuple(s32[] constant(2)), tuple(s32[] constant(0))), slice_sizes={{2}}"
AMONG_REPLICAS = {
    "all-to-all(x), dimensions={0}": X.T,
    "all-reduce(x), replica_groups={{2,0,1},{3}}, to_apply=subtract":
        [X[2] - X[0] - X[1]] * 3 + [X[3]],
    "collective-permute(x), source_target_pairs={{0,1},{1,0},{2,2}}": [X[1], X[0], X[2], ZERO],
    f"collective-permute(x, x, {ONE_SLICE}, source_target_pairs={RING}":
        np.hstack([np.roll(X, 1, 0)[:, 2:], X[:, 2:]]),
    "collective-broadcast(x), replica_groups={{2,0,1}}": [X[2], X[2], X[2], ZERO],
    "collective-broadcast(x, s32[1] constant({3})), has_dynamic_root=true": [X[3]] * 4,
    "collective-reduce(x), replica_groups={{1,0},{2,3}}, to_apply=add":
        [ZERO, X[0] + X[1], X[2] + X[3], ZERO],
    "all-reduce-start(x), to_apply=add\n d = all-reduce-done(r)": [X.sum(0)] * 4,
    "(f32[4], f32[16]) all-gather-start(x), dimensions={0}\n d = all-gather-done(r)":
        [X.ravel()] * 4,
    "((f32[4]), f32[4]) all-to-all-start(x), dimensions={0}\n d = f32[4] all-to-all-done(r)": X.T,
    f"""(f32[4], f32[4], u32[], u32[]) collective-permute-start(x), source_target_pairs={RING}
        d = collective-permute-done(r)""": np.roll(X, 1, 0),
}  # fmt: skip
AMONG_BOTH = {
    "replica-id()": np.uint32([0, 0, 1, 1]),
    "partition-id()": np.uint32([0, 1, 0, 1]),
    "all-to-all(x, negate(x)), channel_id=1\n second = get-tuple-element(r), index=1":
        [X[1], -X[1], X[3], -X[3]],
    "collective-permute(x), channel_id=1, source_target_pairs={{0,1},{1,0}}": X[[1, 0, 3, 2]],
    "collective-permute(x), source_target_pairs={{0,1},{1,0}}": X[[2, 3, 0, 1]],
}  # fmt: skip


@pytest.mark.parametrize("instruction", [*AMONG_REPLICAS, *AMONG_BOTH])
def test_what_each_device_gets(on_four, instruction):
    module = module_of(f"r = {instruction}", BOTH if instruction in AMONG_BOTH else REPLICAS)
    assert_same(on_four(module, X), (AMONG_REPLICAS | AMONG_BOTH)[instruction])


def test_a_sum_is_rounded_once_and_each_operand_keeps_its_type(on_four):
    module = module_of("""a = bf16[] parameter(1) n = s32[] parameter(2)
        ROOT r = (bf16[], s32[]) all-reduce(a, n), to_apply=add""")
    a, n = np.array([256, 1, 1, 2], ml_dtypes.bfloat16), np.int32([1 << 30, 1, 1, 1])
    assert [each.tolist() for each in on_four(module, X, a, n)] == [[260] * 4, [(1 << 30) + 3] * 4]


def test_ragged_all_to_all(on_four):
    module = module_of(
        """out = f32[4] parameter(1) from = s32[2] parameter(2) sent = s32[2] parameter(3)
        to = s32[2] parameter(4) awaited = s32[2] parameter(5)
        ROOT r = f32[4] ragged-all-to-all(x, out, from, sent, to, awaited)""",
        "replica_count=2",
    )
    data = np.float32([[1, 2, 3, 0], [4, 5, 0, 0]]), np.full((2, 4), -1, "f4")
    numbers = np.int32([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]])
    assert on_four(module, *data, *numbers, devices=2).tolist() == [[1, 4, -1, -1], [2, 3, 5, -1]]
    numbers[3, 1, 0] = 1
    with pytest.raises(hlo.HloError, match=r"%r .*device 0 sends 2 rows, not 1 \(on device 1\)"):
        on_four(module, *data, *numbers, devices=2)


def peers(pairs):
    return f'channel_id=1, frontend_attributes={{_xla_send_recv_source_target_pairs="{pairs}"}}'


BEGUN = "(f32[4], u32[], token[])"


def transfer(order, pairs=RING):
    steps = {
        "send": f"s = {BEGUN} send(x, t), {peers(pairs)}",
        "recv": f"r = {BEGUN} recv(t), {peers(pairs)}",
        "send-done": "sent = token[] send-done(s), channel_id=1",
        "recv-done": "got = (f32[4], token[]) recv-done(r), channel_id=1",
    }
    body = "\n".join(steps[each] for each in order.split())
    last = "ROOT y = f32[4] get-tuple-element(got), index=0"
    return module_of(f"t = token[] after-all()\n{body}\n{last}", PARTITIONS)


def test_send_and_recv(on_four):
    assert_same(on_four(transfer("recv send recv-done send-done"), X), np.roll(X, 1, 0))
    chain = transfer("send send-done recv recv-done", "{{0,1},{1,2}}")
    assert_same(on_four(chain, X), np.stack([0 * X[0], X[0], X[1], 0 * X[0]]))


@pytest.mark.parametrize(
    ("order", "wait"),
    [
        ("recv recv-done send send-done", r"device 1 waits at %got \(recv-done\) for device 0"),
        ("send send-done recv recv-done", r"device 1 waits at %sent \(send-done\) for device 2"),
    ],
)
def test_a_ring_in_the_wrong_order_is_a_deadlock(on_four, order, wait):
    with pytest.raises(hlo.HloError, match=wait):
        on_four(transfer(order), X)


def test_a_transfer_is_carried_round_a_loop(on_four):
    state = f"(s32[], {BEGUN}, {BEGUN})"

    def begin(data):
        return f"""t = token[] after-all() r = {BEGUN} recv(t), {peers(RING)}
            s = {BEGUN} send({data}, t), {peers(RING)}"""

    finish = """receiving = get-tuple-element(p), index=1 sending = get-tuple-element(p), index=2
        sent = send-done(sending), channel_id=1 got = recv-done(receiving), channel_id=1
        y = f32[4] get-tuple-element(got), index=0"""
    loop = f"""more {{ p = {state} parameter(0) i = s32[] get-tuple-element(p), index=0
          ROOT c = pred[] compare(i, s32[] constant(2)), direction=LT }}
        step {{ p = {state} parameter(0) i = s32[] get-tuple-element(p), index=0
          {finish} {begin("y")} ROOT n = tuple(add(i, s32[] constant(1)), r, s) }}"""
    body = f"""{begin("x")} p = while(tuple(s32[] constant(0), r, s)), condition=more, body=step
        {finish}"""
    assert_same(on_four(module_of(body, PARTITIONS, loop), X), np.roll(X, 3, 0))


def test_an_async_call_finishes_the_transfers_that_it_returns(on_four):
    both = f"""both {{ x = f32[4] parameter(0) t = token[] parameter(1)
        r = {BEGUN} recv(t), {peers(RING)} s = {BEGUN} send(x, t), {peers(RING)}
        ROOT pair = tuple(r, s) }}"""
    body = f"""t = after-all()
        a = ((f32[4], token[]), ({BEGUN}, {BEGUN}), s32[]) async-start(x, t), calls=both
        done = async-done(a) r = get-tuple-element(done), index=0
        ROOT y = get-tuple-element(r), index=0"""
    assert_same(on_four(module_of(body, PARTITIONS, both), X), np.roll(X, 1, 0))


def branching(first, others):
    branches = f"""first {{ x = f32[4] parameter(0) {first} }}
        others {{ x = f32[4] parameter(0) {others} }}"""
    body = """is_first = pred[] compare(replica-id(), u32[] constant(0)), direction=EQ
        ROOT r = f32[4] conditional(is_first, x, x), branch_computations={first, others}"""
    return module_of(body, REPLICAS, branches)


SUM = "sum = f32[4] all-reduce(x), to_apply=add"


def test_devices_meet_from_different_branches_though_one_has_no_use_for_the_result(on_four):
    module = branching(f"{SUM} ROOT y = negate(x)", SUM)
    assert_same(on_four(module, X), np.stack([-X[0], *[X.sum(0)] * 3]))


def test_a_deadlock_says_who_waits_where(on_four):
    before = threading.enumerate()
    said = r"devices 1-3 wait at %sum \(all-reduce\) for device 0\n  device 0 has finished"
    with pytest.raises(hlo.HloError, match=said):
        on_four(branching("ROOT y = negate(x)", SUM), X)
    with pytest.raises(hlo.HloError, match=r"device 0 waits at %other .* for devices 1-3\n"):
        on_four(branching("other = f32[4] all-to-all(x), dimensions={0}", SUM), X)
    assert_all_end(set(threading.enumerate()) - set(before))


def assert_all_end(threads):
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


FOR_EVER = """yes { x = f32[4] parameter(0) ROOT c = pred[] constant(true) }
    step { x = f32[4] parameter(0) ROOT y = f32[4] sine(x) }"""


def test_ctrl_c_stops_a_device_in_a_loop(on_four):
    hlo.register_custom_call("ctrl_c", lambda op, x: os.kill(os.getpid(), signal.SIGINT) or x)
    body = """y = f32[4] custom-call(x), custom_call_target="ctrl_c"
        ROOT r = while(y), condition=yes, body=step"""
    before = threading.enumerate()
    with pytest.raises(KeyboardInterrupt):
        on_four(module_of(body, REPLICAS, FOR_EVER), X)
    assert_all_end(set(threading.enumerate()) - set(before))


def test_limits(on_four):
    with pytest.raises(hlo.HloError, match=r"limit of 9 steps \(on device 0\)"):
        on_four(module_of("r = while(x), condition=yes, body=step", "", FOR_EVER), X, max_steps=9)
    gather = module_of("ROOT r = f32[16] all-gather(x), dimensions={0}")
    assert on_four(gather, X, max_memory=1024).shape == (4, 16)
    with pytest.raises(hlo.HloError, match="of memory for each of 4 devices, but the limit is 200"):
        on_four(gather, X, max_memory=200)


SUM_IN = "all-reduce(x), to_apply=add, replica_groups="
PERMUTE = "collective-permute(x), channel_id=1, source_target_pairs="


@pytest.mark.parametrize(
    ("heading", "instruction", "devices", "said"),
    [
        (REPLICAS, SUM_IN + "{{0,1},{2,4}}", 4, "%r .*names replica 4, but the run has 4"),
        ("", SUM_IN + "{{0,1}}", 4, "%r .*replica 2 of 4 is in none"),
        ("", SUM_IN + "{{0,1},{1,2}}", 4, "%r .*overlap: they name 1"),
        ("", PERMUTE + "{{0,1},{2,1}}", 4, "%r .*1 is the target of several"),
        (BOTH, PERMUTE + "{{0,2}}", 4, "%r .*names partition 2"),
        (REPLICAS, "f32[8] all-gather(x), dimensions={0}", 4, "%r .*for groups of 2, not of 4"),
        ("", "f32[4] all-to-all(x), dimensions={0}", 3, r"%r .*f32\[4\] does not split in 3"),
        ("", f"{BEGUN} send(x, after-all()), channel_id=1", 4, "%r .*lacks the frontend attribute"),
        (REPLICAS, "negate(x)", 8, "the module is for 4 devices, not 8"),
        ("", "negate(x)", 2, r"parameter 0 \(%x\) must be f32\[2,4\], not f32\[4,4\]"),
        ("", "negate(x)", 0, "devices must be a whole number"),
        ("", "negate(x)", 5000, "more than a run's limit of 4,096"),
    ],
)
def test_what_does_not_fit(on_four, heading, instruction, devices, said):
    with pytest.raises(hlo.HloError, match=said):
        on_four(module_of(f"ROOT r = {instruction}", heading), X, devices=devices)


@both_engines
def test_one_device_in_the_place_of_several_gives_a_warning(run):
    with pytest.warns(hlo.HloWarning, match="%sum .* spans 4 devices.*give devices=4"):
        run(module_of(SUM), X[0])


def test_each_device_draws_its_own_random_numbers(on_four):
    module = module_of(
        "r = f32[] rng(f32[] constant(0), f32[] constant(1)), distribution=rng_uniform"
    )
    assert len(set(on_four(module, X).tolist())) == 4


def test_optimize_keeps_what_depends_on_the_device():
    module = module_of("""one = f32[4] broadcast(f32[] constant(1)), dimensions={}
        count = f32[4] all-reduce(one), to_apply=add
        edge = f32[4] collective-permute(one), source_target_pairs={{0,1}}
        part = f32[1] reduce-scatter(one), dimensions={0}, to_apply=add
        ROOT r = tuple(count, edge, part, replica-id(), partition-id())""")
    expected = hlo.evaluate(module, X, devices=4)
    hlo.run_passes(module, "optimize")
    assert {"all-reduce", "replica-id", "partition-id"} <= set(opcodes(module))
    assert_same(hlo.evaluate(module, X, devices=4), expected)


def test_a_manual_region_with_uneven_tiles(on_four):
    tiles = "sharding={devices=[2,2]3,1,2,0}"
    module = hlo.parse(f"""x = f32[3,4] parameter(0), {tiles}
        mine = f32[2,2] custom-call(x), custom_call_target="SPMDFullToShardShape"
        id = f32[2,2] broadcast(f32[] convert(partition-id())), dimensions={{}}
        sum = add(mine, id)
        r = f32[3,4] custom-call(sum), custom_call_target="SPMDShardToFullShape", {tiles}""")
    owners = np.float32([[3, 3, 1, 1], [3, 3, 1, 1], [2, 2, 0, 0]])
    assert_same(on_four(module, X[:3], devices=None), X[:3] + owners)
    wrong = hlo.parse(hlo.to_hlo_text(module).replace("[2,2]3", "[4,1]3"))
    with pytest.raises(hlo.HloError, match=r"%r .*is not cut into tiles of f32\[2,2\]"):
        on_four(wrong, X[:3], devices=None)
