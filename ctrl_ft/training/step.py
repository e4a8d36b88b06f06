"""The training step. It joins a model, an `Objective` and an `Optimizer`, and cuts their work into XLA's programs.

It sums gradients over micro-batches and replicas, and decides everything on the device, so Python can queue the next
step without waiting for this one. The plan chooses only where programs begin and end: around the whole step, around
the gradients and the update, or around a block.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model.transformer import Transformer
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime import strategies
from ctrl_ft.runtime.graphs import compiled, fold, traced, writing
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings.spec import DataSpec
from ctrl_ft.training import in_place
from ctrl_ft.training.feed import Feeder
from ctrl_ft.training.objectives import Objective
from ctrl_ft.training.optimizer import Optimizer
from ctrl_ft.training.sums import HeldSums, Sums

_TALLY = "loss_and_tokens"  # Summed beside the gradients.


class StepMetrics(NamedTuple):
    """Over the whole global batch."""

    loss: float
    tokens: float
    gradient_norm: float
    loss_scale: float


class Step:
    def __init__(
        self, model: Transformer, objective: Objective, optimizer: Optimizer, strategy: Any, data: DataSpec, plan: Plan
    ) -> None:
        self.model, self._objective, self.optimizer = model, objective, optimizer
        self._strategy, self._plan, self._most_tokens = strategy, plan, data.batch_size * data.sequence_len
        self._micro_batches = plan.micro_batches(data.batch_size)
        self.feeder = Feeder(strategy, self._micro_batches, plan.micro_batch_size, objective.blank(data.sequence_len))

        self.weights, self._sharding = dict(optimizer.weights), model.sharding
        self._softmax_names = [name for name in (model.softmax.name, "softmax_bias") if name in self.weights]
        sum_type = tf.bfloat16 if plan.half_gradients else tf.float32
        self._sum_specs = {name: tf.TensorSpec(weight.shape, sum_type) for name, weight in self.weights.items()}
        self._sum_specs[_TALLY] = tf.TensorSpec([2])
        # A weight that gets one gradient in a step has no sum to clear first, which saves passes over memory.
        has_one = self._micro_batches == 1 and not self._sharding
        self._set_whole = {name for name in self.weights if has_one and name.startswith("blocks.")}
        with strategies.scope(strategy):
            self._held = None if plan.is_one_program(data.batch_size) else HeldSums(self._sum_specs)
        self.calls = self._calls()
        self._validate = self._distributed(self._around_model(self._validate_rows))

    def __call__(self, feed: Any) -> tf.Tensor:
        """Queue a step on what `feeder.send` gave, and return its `StepMetrics` as a vector, without waiting."""
        for call, written in self.calls:
            with writing(written):
                metrics = call(feed)
        return metrics[0]

    # What is computed.

    def _accumulate(self, sums: Sums, feed: tf.Tensor) -> None:
        """Add the gradients of one replica's micro-batches."""
        fold(self._micro_batches, functools.partial(self._add_micro_batch, sums, self.feeder.unpack(feed).rows))

    def _add_micro_batch(self, sums: Sums, rows: Any, index: tf.Tensor) -> tuple[()]:
        batch = tf.nest.map_structure(lambda field: field[index], rows)
        targets = self._objective.targets(batch)
        with tf.GradientTape() as tape:
            hidden = self.model.hidden(batch.ids, batch.positions, batch.seeds, batch.seen_until)
        if self._sharding:
            d_hidden = self._sharded_head(self._sharding, sums, hidden, targets, batch)
        else:
            head = functools.partial(self._head, sums)
            d_hidden = (compiled(head) if self._plan.by_block else head)(hidden, targets, batch)
        for name, gradient in tape.gradient(hidden, self.weights, d_hidden).items():
            if isinstance(gradient, tf.IndexedSlices):
                sums.add_rows(name, gradient.indices, gradient.values)
            elif gradient is not None:
                (sums.set if name in self._set_whole else sums.add)(name, gradient)
        return ()

    def _head(self, sums: Sums, hidden: tf.Tensor, targets: tf.Tensor, batch: Any) -> tf.Tensor:
        """Add the loss and the softmax's gradients, and return the gradient of `hidden`."""
        totals = {name: tf.convert_to_tensor(sums.totals[name]) for name in self._softmax_names}
        loss = self._objective(hidden, targets, batch, self._scale(), totals)
        for name, total in loss.totals.items():
            sums.set(name, total)
        sums.add(_TALLY, tf.stack([tf.reduce_sum(loss.sums), loss.count]))
        return loss.d_hidden

    def _sharded_head(self, sharding: Sharding, sums: Sums, hidden: tf.Tensor, *batch: Any) -> tf.Tensor:
        """The softmax's gradient is whole only until it has been summed over the replicas."""
        softmax, specs = self.model.softmax, {name: self._sum_specs[name] for name in (*self._softmax_names, _TALLY)}
        if softmax.name in specs:
            specs[softmax.name] = tf.TensorSpec(softmax.matrix.shape, specs[softmax.name].dtype)

        def head(*inputs: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            return self._head(whole := Sums(specs), *inputs), whole.totals

        d_hidden, totals = self._with_whole_softmax(head, hidden, *batch)
        shares = {name: sharding.scatter(total) if name == softmax.name else total for name, total in totals.items()}
        for name, share in shares.items():
            sums.add(name, share)
        with tf.control_dependencies(list(shares.values())):
            return tf.identity(d_hidden)

    def _with_whole_softmax(self, function: Callable[..., Any], hidden: tf.Tensor, *others: Any) -> Any:
        """Call `function`, compiled."""
        if not self._sharding:
            return compiled(function)(hidden, *others)
        matrix = self.model.softmax.matrix

        def call(whole: tf.Tensor, *inputs: Any) -> Any:
            with keras.StatelessScope([(matrix, whole)]):
                return function(*inputs)

        return compiled(call)(self._sharding.gather(matrix.value, matrix.shape[1], hidden), hidden, *others)

    def _scale(self) -> tf.Tensor:
        """The count of real tokens is known only after the all-reduce, so until then the most possible stands in."""
        return tf.divide(self.optimizer.loss_scale, float(self._most_tokens))

    def _update(self, sums: Sums, feed: tf.Tensor) -> tf.Tensor:
        _, *rates = self.feeder.unpack(feed)
        summed_loss, tokens = tf.unstack(tf.convert_to_tensor(sums.totals[_TALLY]))
        loss, factor = summed_loss / tf.maximum(tokens, 1), 1 / (self._scale() * tf.maximum(tokens, 1))
        loss_scale = tf.convert_to_tensor(self.optimizer.counters.loss_scale)
        norm = self.optimizer.update(sums.totals, factor, loss, tokens > 0, *rates)
        return tf.stack(StepMetrics(loss, tokens, norm, loss_scale))

    def _validate_rows(self, feed: tf.Tensor) -> tf.Tensor:
        batch = tf.nest.map_structure(lambda field: field[0], self.feeder.unpack(feed).rows)
        targets = self._objective.targets(batch)
        hidden = self.model.hidden(batch.ids, batch.positions, seen_until=batch.seen_until)
        return self._with_whole_softmax(self._objective.validate, hidden, targets, batch)

    # How it is cut into programs.

    def _calls(self) -> list[tuple[Callable[[Any], Any], list[tf.Variable]]]:
        """The calls of a step, each with the variables that XLA writes in it."""
        updated, held = [*self.weights.values(), *self.optimizer.variables], self._held

        def whole(feed: tf.Tensor) -> tf.Tensor:
            sums = Sums(self._sum_specs)
            self._accumulate(sums, feed)
            return self._update(sums, feed)

        if held is None:
            return [(self._distributed(compiled(whole)), updated)]

        def accumulate(feed: tf.Tensor) -> None:
            self._around_weights(lambda: held.clear(but=self._set_whole))()
            self._accumulate(held, feed)

        def reduce_and_update(feed: tf.Tensor) -> tf.Tensor:
            if self._plan.replicas > 1:
                held.all_reduce(but=self._sharding.columns if self._sharding else ())
            return self._around_weights(functools.partial(self._update, held))(feed)

        # Block by block, a failure leaves the blocks' own sums whole: what writes them allocates no memory.
        summed = [total for name, total in held.totals.items() if not (self._plan.by_block and "blocks" in name)]
        update = self._distributed(reduce_and_update), updated
        if not self._sharding:
            return [(self._distributed(self._around_model(accumulate)), summed), update]

        # Replicas cannot meet inside a loop of the graph, so each micro-batch is a call.
        add = self._distributed(lambda feed, index: self._add_micro_batch(held, self.feeder.unpack(feed).rows, index))
        indices = map(tf.constant, range(self._micro_batches))
        micro_batches = [(functools.partial(add, index=index), summed) for index in indices]
        return [(self._distributed(lambda _: held.clear()), list(held.totals.values())), *micro_batches, update]

    def _around_model(self, function: Callable[..., Any]) -> Any:
        return function if self._plan.by_block else compiled(function)

    def _around_weights(self, function: Callable[..., Any]) -> Any:
        """Where memory is short on a CPU, a program for each band needs less scratch than one for all.

        Shards go that way everywhere, since XLA cannot hold the collectives that lie between them.
        """
        is_by_band = self._sharding or (self._plan.by_block and self._plan.placement.kind == "CPU")
        return function if is_by_band else compiled(function)

    def _distributed(self, function: Callable[..., Any]) -> Any:
        def run(feed: Any, **others: tf.Tensor) -> Any:
            # strategy.run fails when it is handed a compiled function directly.
            results = self._strategy.run(lambda local: function(local, **others), [feed])
            return self._strategy.experimental_local_results(results)

        return traced(run)

    def validate(self, rows: Sequence[Any]) -> np.ndarray:
        """What the objective finds of each row. It runs in training's micro-batches, and so needs no more memory."""
        size = self.feeder.capacity // self._micro_batches
        groups = (self.feeder.send(rows[start : start + size]) for start in range(0, len(rows), size))
        return np.concatenate([losses for feed in groups for losses in self._validate(feed)])[: len(rows)]

    def release(self) -> None:
        """Free the model and all that goes with it. Nothing here can be used afterwards."""
        sums = self._held.totals.values() if self._held else ()
        in_place.release(
            self._strategy, [*(weight.value for weight in self.model.weights), *self.optimizer.variables, *sums]
        )
