"""Count the work that a run will do, for the estimate of its time."""

import math

from ctrl_ft.data.records.store import VALIDATION, Records
from ctrl_ft.planning.timing import Workload
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.training import recipe as recipes
from ctrl_ft.training import teachers
from ctrl_ft.weights.pretrained import Pretrained

_SHOWN_TOKENS = 200


def rewrite_steps(settings: config.Train, recipe: Recipe) -> int:
    """The number of steps on rewriting pairs. It is 0 if the run does not learn to rewrite."""
    return (settings.rewrite_steps or recipe.rewrite_steps) if settings.rewrite else 0


def drafted_tokens(settings: config.Train, recipe: Recipe, records: Records) -> int:
    """About how many tokens of real sentences the teacher drafts. It is 0 if the run needs no teacher."""
    if records.has_pairs:
        return 0
    most = recipes.drafted_tokens(settings, rewrite_steps(settings, recipe))
    return min(most, int(records.manifest["train_tokens"]))


def count(settings: config.Train, recipe: Recipe, records: Records, start: Pretrained, replayed: int = 0) -> Workload:
    """The work of a run whose steps, batch size and length are set. It has `replayed` tokens still to generate."""
    steps = settings.steps or 0
    length = settings.sequence_len or 0
    batch_size = settings.global_batch_size
    pair_steps = rewrite_steps(settings, recipe)
    refining_steps = recipes.refining_steps(records, pair_steps)
    drafted = drafted_tokens(settings, recipe, records)
    held_out = sum(counts.tokens_in(VALIDATION) for counts in records.codes.values())
    if not records.manifest.get("validates_whole"):
        held_out = min(held_out, max(recipes.VALIDATION_TOKENS, length * len(records.codes)))
    tuned_tokens = steps * batch_size * length
    return Workload(
        steps=steps,
        step_tokens=batch_size * length,
        validations=math.ceil(steps / recipes.validation_interval(settings, steps)) if steps else 0,
        validation_tokens=max(held_out, batch_size * length) if held_out else 0,
        replayed_tokens=replayed,
        rewriting_steps=pair_steps - refining_steps,
        refining_steps=refining_steps,
        teacher=teachers.architecture_of(settings.teacher) if drafted and settings.teacher else None,
        drafted_tokens=drafted,
        redrafted_tokens=recipe.student_drafts * min(drafted, recipes.redrafted_tokens(settings, pair_steps)),
        distilling_steps=recipes.distill_steps(settings, recipe, start, records, steps),
        distilling_step_tokens=math.ceil(batch_size * recipe.distill_batch_share) * length,
        labeller_tokens=min(records.manifest["train_tokens"], recipes.labeller_tokens(tuned_tokens))
        if settings.labeller
        else 0,
        shown_tokens=_SHOWN_TOKENS if settings.show_samples else 0,
    )
