"""What a GPU would be asked to do, read from the graphs and run on the CPU. tools/check_gpu.py needs a real one."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from ctrl_ft import api
from ctrl_ft.families import FAMILIES
from ctrl_ft.families.family import Config
from ctrl_ft.inference.decoder import COMPILED_STEPS
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Bias, make_requests
from ctrl_ft.model import flash
from ctrl_ft.model.kernels import Mask, plain
from ctrl_ft.model.loss import Tile
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime import placement, strategies
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.training import loop
from ctrl_ft.training.objectives import NextToken
from ctrl_ft.training.state import setup_for, step_for
from ctrl_ft.training.step import Step
from tests.support import OTHER_TRAITS, TINY, built, metrics, random_model, resolved_run
from tests.training.steps import GPU, step_of

CARD = dataclasses.replace(GPU, precision="bfloat16", memory=80 * 10**9, has_flash_attention=True)
MOVES_NOTHING = {"Const", "Identity", "IdentityN", "NoOp", "Placeholder"}


def has_kernel(op, devices):
    return any(
        kernel.device_type in devices
        and all(
            op.get_attr(c.name) in c.allowed_values.list.type
            for c in kernel.constraint
            if op.node_def.attr[c.name].type
        )
        for kernel in kernels.get_registered_kernels_for_op(op.type).kernel
    )


def audit(graph, compiled=False):
    """Count a graph's calls of XLA and its ops outside them, and name each op that a GPU could not run."""
    found = collections.Counter()
    for op in graph.get_operations():
        attributes = op.node_def.attr
        launches = not compiled and "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b
        called = [value.func.name for value in attributes.values() if value.HasField("func")]
        for name in called:
            found += audit(graph._get_function(name).graph, compiled or launches)
        if launches:
            found["compiled calls"] += 1
        elif op.type not in MOVES_NOTHING:
            found["plain ops"] += not compiled and "Call" not in op.type
            if not called and not has_kernel(op, ["XLA_GPU_JIT"] if compiled else ["GPU", "DEFAULT"]):
                found[f"no kernel: {op.type} {[x.dtype.name for x in op.inputs]}"] += 1
    return +found


def audit_step(step):
    feed = step.feeder.send([])
    return sum((audit(call.get_concrete_function(feed).graph) for call, _ in step.calls), collections.Counter())


@pytest.fixture(scope="module", autouse=True)
def xla_kernels():
    """They are registered when XLA is first used."""
    tf.function(tf.square, jit_compile=True)(1.0)


def test_the_audit_finds_an_op_that_would_fall_back_to_the_host():
    graph = tf.function(lambda x: tf.strings.length(tf.as_string(x))).get_concrete_function(tf.zeros([2])).graph
    assert any(key.startswith("no kernel: AsString") for key in audit(graph))


@pytest.mark.parametrize(("options", "calls"), [({}, 1), ({"micro_batch_size": 8, "recompute": True}, 2)])
def test_a_step_of_gpt2_is_one_compiled_call_or_two_with_micro_batches(options, calls):
    """The plan is that for gpt2's full size. The graph is then traced smaller, which changes only its sizes."""
    plan = Planner(FAMILIES["gpt2"].read(Config("gpt2", {})), config.Train(batch_size=32, **options), CARD, 256).plan()
    assert plan.flash_attention
    architecture = dataclasses.replace(
        FAMILIES["gpt2"].read(Config("gpt2", {"n_embd": 96, "n_layer": 2})), code_rows=16
    )
    resolved = resolved_run(plan, batch_size=32, sequence_len=256)
    model = Transformer(architecture, setup_for(resolved))
    model.load({name: np.zeros(shape, np.float32) for name, shape in architecture.shapes().items()})
    strategy = tf.distribute.OneDeviceStrategy("/CPU:0")
    step = step_for(
        model, NextToken(model.softmax, Tile(plan.loss_chunk, plan.vocabulary_slice)), strategy, resolved, Progress()
    )
    assert audit_step(step) == {"compiled calls": calls}
    step.release()


@pytest.mark.parametrize("setup", [{"method": "full"}, {"method": "lora", "int8": True}])
@pytest.mark.slow
def test_block_by_block_every_op_has_a_gpu_kernel_and_the_update_is_one_call(setup):
    model = built(random_model("ctrl"), "bfloat16", dropout=0.1, recompute=True, kernel=flash.attend, **setup)
    step = step_of(model, placement=CARD, recompute=True, by_block=True, micro_batch_size=2, flash_attention=True)
    assert audit_step(step).keys() == {"compiled calls", "plain ops"}
    assert audit(step.calls[-1][0].get_concrete_function(step.feeder.send([])).graph) == {"compiled calls": 1}


def test_an_int8_table_is_read_on_the_card():
    engine = Engine(random_model(layers=1), "bfloat16", Quantization.INT4, compiles=True)
    assert engine.keras.embedding.matrix.dtype == "int8"
    for graph in (engine.decoder.prefill, engine.scorer.windows):
        assert audit(graph.get_concrete_function().graph).keys() <= {"plain ops", "compiled calls"}


def test_each_card_gathers_shards_itself_in_one_run_after_another():
    whole, ids = np.random.default_rng(0).integers(-128, 128, (9, 22), np.int8), np.int32([[8, 0, 3]])

    def check(count):
        cards = dataclasses.replace(CARD, devices=tuple(f"/CPU:{index}" for index in range(count)))
        strategy = strategies.make_strategy(config.Train(strategy="sharded"), cards)
        sharding = Sharding(strategy)
        with strategies.scope(strategy):
            table = sharding.hold("table", whole, trainable=False)

        def replica():
            return sharding.all_gather(table.value, 22, tf.constant(0)), sharding.rows(table, tf.constant(ids))

        call = tf.function(lambda: strategy.experimental_local_results(strategy.run(replica)), autograph=False)
        for matrix, rows in call():
            assert np.array_equal(matrix, whole) and np.array_equal(rows, whole[ids])
        graph = call.get_concrete_function().graph
        assert len({op.device for op in graph.get_operations() if op.type == "CollectiveGatherV2"}) == count
        assert audit(graph).keys() == {"plain ops", "compiled calls"}

    check(2)
    check(3)


def test_a_gpus_loop_waits_once_a_step_with_the_next_one_queued_and_gives_the_same_losses(table, tmp_path, monkeypatch):
    options = TINY | {"input": table, "steps": 12, "validation_fraction": 0, "validate_every": 12}
    on_a_cpu = api.train(**options, output=tmp_path / "cpu")
    tensor, events = type(tf.constant(0)), []

    def watch(owner, name, event):
        inner = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: events.append(event(*a)) or inner(*a))

    watch(Step, "__call__", lambda *_: "queue")
    watch(loop.Trainer, "_record", lambda *_: "read")
    watch(tensor, "_numpy", lambda _: "wait" if threading.current_thread() is threading.main_thread() else "fetch")
    monkeypatch.setattr(placement, "place", lambda settings: GPU)
    run = api.train(**options, output=tmp_path / "run")

    steps = events[events.index("read") + 1 : len(events) - events[::-1].index("read")]
    assert [event for event in steps if event != "fetch"] == ["queue", *["queue", "read"] * 10, "read"]
    assert events.count("fetch") == 12
    assert metrics(run) == pytest.approx(metrics(on_a_cpu), rel=1e-5)


def test_many_decode_steps_are_one_call_and_new_lengths_and_settings_compile_nothing():
    source = random_model(layers=1, context=300, **OTHER_TRAITS)
    engine, calls = Engine(source, "bfloat16", compiles=True), []

    def write(prompts, code="A", **settings):
        asked = [(prompt, code) for prompt in prompts]
        requests = make_requests(source, asked, config.Sampling(**{"max_tokens": 5, "seed": 0} | settings))
        engine.finish(requests)
        return requests

    write([""])
    ((size, program),) = engine.decoder.programs.items()
    engine.decoder.programs[size] = lambda *inputs: calls.append(inputs) or program(*inputs)
    assert len(write(["a"], max_tokens=64, temperature=0, penalty=2)[0].token_ids) == 64
    assert len(calls) == 64 / COMPILED_STEPS
    write(["a" * 200, "b"], top_k=0, top_p=0.5)
    write(["abc"], "A:0.5,Café:0.2", top_k=200, guidance=3)
    write(["a" * 77] * 3, None, top_k=0)
    write(["a"], regex="[ab]{3}")
    slowed, free = make_requests(source, [("a", "A")] * 2, config.Sampling(max_tokens=16, min_tokens=16), 2)
    slowed.bias, free.top_logprobs, before = Bias({98: 5}, 0.5, 0.5), None, len(calls)
    engine.finish([slowed, free])
    assert (len(calls) - before, len(slowed.logprobs)) == (2, 16)
    assert list(engine.decoder.programs) == [size]
    assert program.experimental_get_tracing_count() == 1

    engine.decoder.pool.resize(*size[:2])
    hlo = program.experimental_get_compiler_ir(*tf.nest.map_structure(tf.convert_to_tensor, calls[0]))(stage="hlo")
    assert " conditional(" not in hlo
    assert hlo.partition("\n")[0].count("-alias") == len(engine.decoder.pool.variables)
    assert audit(tf.function(program).get_concrete_function(*calls[0]).graph) == {"compiled calls": 1}
    for graph in (engine.decoder.prefill, engine.decoder.pool._copy, engine.decoder.decode):
        assert audit(graph.get_concrete_function().graph).keys() == {"plain ops"}


def test_a_flash_kernel_that_fails_or_is_wrong_is_found_out():
    architecture = random_model(**OTHER_TRAITS).architecture

    def blind_to_documents(queries, keys, values, mask):
        return plain(queries, keys, values, Mask(mask.positions * 0 + tf.range(16)))

    assert flash.failure(architecture, "bfloat16", 16, plain) is None
    assert "% off" in flash.failure(architecture, "bfloat16", 16, blind_to_documents)
    assert "fails" in flash.failure(architecture, "bfloat16", 16)


def test_a_run_falls_back_from_flash_attention_with_one_line(table, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(placement, "place", lambda settings: CARD)
    run = api.train(**TINY, input=table, steps=2, validation_fraction=0, output=tmp_path / "run")
    assert capsys.readouterr().err.count("flash attention is not used") == 1
    assert np.isfinite(metrics(run)).tolist() == [True, True]
