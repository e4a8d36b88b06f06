"""A run with nothing left open. It is what `run.json` stores, and all that the phases know of the user's options."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

from ctrl_ft.planning.plan import Plan
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import DataSpec, ModelSpec, OptimizationSpec, Recipe
from ctrl_ft.training import workload


@dataclass(frozen=True)
class ResolvedRun:
    """The options, the recipe and the plan of a run, with every default worked out."""

    settings: config.Train  # What the user asked for, and the values that were worked out for the rest.
    recipe: Recipe  # The values that no option sets.
    plan: Plan  # How the steps are fitted into the devices.

    def with_options(self, **options: Any) -> Self:
        """A copy with these options changed. A later phase uses it for its own steps and rates."""
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **options))

    @functools.cached_property
    def data(self) -> DataSpec:
        return DataSpec.of(vars(self.settings))

    @functools.cached_property
    def model(self) -> ModelSpec:
        return ModelSpec.of(vars(self.settings))

    @functools.cached_property
    def optimization(self) -> OptimizationSpec:
        return OptimizationSpec.of(vars(self.settings))

    @property
    def steps(self) -> int:
        return self.settings.steps or 0

    @property
    def rewrite_steps(self) -> int:
        """The number of steps on rewriting pairs. It is 0 if the run does not learn to rewrite."""
        return workload.rewrite_steps(self.settings, self.recipe)

    @property
    def encoder_entry(self) -> dict[str, str]:
        """The entry of a model's history that names the encoder which was asked for, without any path to it."""
        return {"encoder": PurePath(self.settings.encoder).name} if self.settings.encoder else {}
