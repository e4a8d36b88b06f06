"""The training step: sum gradients over micro-batches, reduce them over replicas, then update or discard.

Each replica keeps its sums in variables of its own, so one code path serves any number of micro-batches and devices.
What follows from the totals (clipping, skipping, the loss scale) is decided once, in Python, for all replicas.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.data.windows import Batch, stack
from ctrl_ft.model.loss import Totals, cross_entropy
from ctrl_ft.model.transformer import Block, Transformer
from ctrl_ft.settings import config
from ctrl_ft.training import in_place
from ctrl_ft.training.in_place import compiled, traced
from ctrl_ft.training.optimizers import OPTIMIZERS
from ctrl_ft.training.planner import Plan
from ctrl_ft.training.recompute import recomputing

_CODES = "code_embedding"


class Sums(NamedTuple):
    """Over the whole global batch."""

    loss: float
    tokens: float
    squared_norm: float
    votes: list[float]


class Step:
    def __init__(self, model: Transformer, strategy: Any, settings: config.Train, plan: Plan) -> None:
        self._model, self._strategy, self._settings = model, strategy, settings
        self._replicas = len(strategy.extended.worker_devices)
        self.weights = {variable.name: variable.value for variable in model.trainable_variables}
        # The few rows of the new codes have far to go, and get Adam whatever the rest can afford.
        self._optimizers = {name: OPTIMIZERS["adamw" if name == _CODES else plan.optimizer] for name in self.weights}
        with strategy.scope():
            sum_type = tf.bfloat16 if plan.half_gradients else tf.float32
            self.sums = {name: _filled(weight.shape, 0, sum_type) for name, weight in self.weights.items()}
            self._loss_and_tokens = _filled([2], 0)
            self.state = {
                name: [
                    [_filled(*slot) for slot in self._optimizers[name].state(shape)]
                    for _, shape in in_place.bands(tuple(weight.shape))
                ]
                for name, weight in self.weights.items()
            }
        self.reduce_graph, self.update_graph = traced(self._reduce), traced(self._update)
        self._head = compiled(self._head_gradients)
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Take a plan's micro-batch and recomputation, which can change in the middle of a run."""
        self.plan = plan
        self._run_block = recomputing(self._model.blocks[0], plan.keep_products) if plan.recompute else Block.__call__

        def distributed(function: Callable[..., Any]) -> Any:
            whole = function if plan.recompute else compiled(function)
            # strategy.run fails when it is handed a compiled function directly.
            return traced(lambda *inputs: self._strategy.run(lambda *own: whole(*own), inputs))

        # Its loops are the one place that needs AutoGraph.
        self._cross_entropy = tf.function(functools.partial(cross_entropy, self._model.embedding, plan.loss_chunk))
        self._losses = compiled(lambda *inputs: self._cross_entropy(*inputs, totals=Totals())[0])
        self.accumulate_graph, self.validate_graph = distributed(self._accumulate), distributed(self._validate)

    def _hidden(self, batch: Batch, seeds: tf.Tensor | None) -> tf.Tensor:
        return self._model(batch.ids, batch.positions, seeds=seeds, run_block=self._run_block)[0]

    def _accumulate(self, batch: Batch, scale: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            hidden = self._hidden(batch, batch.seeds)
        d_hidden = self._head(hidden, batch.targets, batch.weights, scale)
        for name, gradient in tape.gradient(hidden, self.weights, d_hidden).items():
            total = self.sums[name]
            if isinstance(gradient, tf.IndexedSlices):
                in_place.add_rows(total, gradient.indices, gradient.values)
            elif gradient is not None:
                total.assign_add(tf.cast(gradient, total.dtype), read_value=False)

    def _head_gradients(self, hidden: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        sums = Totals(*((self.sums[name],) if name in self.sums else () for name in ("embedding", "softmax_bias")))
        totals = tf.nest.map_structure(tf.convert_to_tensor, sums)
        loss, d_hidden, totals = self._cross_entropy(hidden, targets, weights * scale, totals=totals)
        tf.nest.map_structure(lambda variable, total: variable.assign(total), sums, totals)
        counted = tf.sign(weights)
        self._loss_and_tokens.assign_add([tf.reduce_sum(loss * counted), tf.reduce_sum(counted)])
        return d_hidden

    def _validate(self, batch: Batch) -> tf.Tensor:
        return tf.reduce_sum(self._losses(self._hidden(batch, None), batch.targets, batch.weights) * batch.weights, 1)

    def _reduce(self, votes: tf.Tensor) -> list[tf.Tensor]:
        def on_replica() -> list[tf.Tensor]:
            summed = functools.partial(tf.distribute.get_replica_context().all_reduce, "sum")
            tally = summed(tf.concat([self._loss_and_tokens, votes], 0))
            done = [tally]
            if self._strategy.num_replicas_in_sync > 1:
                # A block at a time: all at once would hold a second copy of every gradient.
                for _, names in itertools.groupby(self.sums, lambda name: name.split(".")[:2]):
                    with tf.control_dependencies(done):
                        totals = [self.sums[name] for name in names]
                        # A variable's bare value names no device, and workers need one to reduce to.
                        reduced = summed([tf.identity(tf.cast(total, tf.float32)) for total in totals])
                        done = [
                            t.assign(tf.cast(r, t.dtype), read_value=False)
                            for t, r in zip(totals, reduced, strict=True)
                        ]
            return [tally, tf.add_n([in_place.squared_norm(total) for total in self.sums.values()])]

        return list(self._strategy.experimental_local_results(self._strategy.run(on_replica))[0])

    def _update(self, factor: tf.Tensor, schedule: tf.Tensor, count: tf.Tensor) -> None:
        settings = self._settings
        for name, weight in self.weights.items():
            rate = schedule * (settings.code_learning_rate if name == _CODES else settings.learning_rate)
            decay = settings.weight_decay if weight.shape.rank == 2 and name != _CODES else 0.0
            rule = self._optimizers[name], factor, rate, decay, count
            for (start, shape), state in zip(in_place.bands(tuple(weight.shape)), self.state[name], strict=True):
                corner = tf.constant([start, 0][: len(shape)])
                self._strategy.extended.update(weight, in_place.update, (self.sums[name], state, corner, shape, *rule))
        self.discard()

    def _micro_batches(self, rows: Sequence[Batch]) -> list[Any]:
        size, length = self.plan.micro_batch_size, len(rows[0].ids) if rows else 0

        def spread(start: int) -> Any:
            def own(context: Any) -> Batch:
                first = start + context.replica_id_in_sync_group % self._replicas * size
                return Batch(*map(tf.constant, stack(rows[first : first + size], size, length)))

            return self._strategy.experimental_distribute_values_from_function(own)

        return [spread(start) for start in range(0, len(rows), size * self._replicas)]

    def accumulate(self, rows: Sequence[Batch], scale: float) -> None:
        """Add the gradients of `scale * sum(loss)` over this worker's rows."""
        for batch in self._micro_batches(rows):
            self.accumulate_graph(batch, tf.constant(scale, tf.float32))

    def reduce(self, votes: Sequence[float] = ()) -> Sums:
        """Sum over all replicas. `votes` ride along, so that workers agree on when to save and to stop."""
        tally, squared_norm = self.reduce_graph(tf.constant(votes, tf.float32))
        loss, tokens, *agreed = tally.numpy().tolist()
        return Sums(loss, tokens, float(squared_norm), agreed)

    def update(self, factor: float, schedule: float, count: int) -> None:
        """Apply `factor` times the sums, at `schedule` times the peak rates, as update number `count`."""
        self.update_graph(*(tf.constant(value, tf.float32) for value in (factor, schedule, count)))

    def discard(self) -> None:
        for total in (self._loss_and_tokens, *self.sums.values()):
            self._strategy.extended.update(total, in_place.clear)

    def validate(self, rows: Sequence[Batch]) -> np.ndarray:
        """Each row's summed loss. It runs in the micro-batches of training, so it needs no more memory."""
        local = self._strategy.experimental_local_results
        losses = [part for batch in self._micro_batches(rows) for part in local(self.validate_graph(batch))]
        return np.concatenate(losses)[: len(rows)]

    def release(self) -> None:
        """Free the model and all that goes with it. Nothing here can be used afterwards."""
        for variable in tf.nest.flatten([[weight.value for weight in self._model.weights], self.sums, self.state]):
            self._strategy.extended.update(variable, in_place.release, group=False)


def _filled(shape: Sequence[int], value: float, dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(lambda: tf.fill(shape, tf.constant(value, dtype)), trainable=False)
