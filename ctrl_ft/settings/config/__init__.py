"""Every option, with its default and its meaning, in one file for each command. None stands for "work it out"."""

from ctrl_ft.settings.config.attribute import Attribute
from ctrl_ft.settings.config.evaluate import Evaluate
from ctrl_ft.settings.config.export import Export
from ctrl_ft.settings.config.generate import Generate
from ctrl_ft.settings.config.loading import AUTO, DEFAULT_ENCODER, DEFAULT_MODEL, NO_ENCODER, SCRATCH, Hardware, Loading
from ctrl_ft.settings.config.rewrite import Rewording, Rewrite
from ctrl_ft.settings.config.sampling import Sampling
from ctrl_ft.settings.config.serve import Serve
from ctrl_ft.settings.config.synthesize import Synthesize
from ctrl_ft.settings.config.table import TABLE_SUFFIXES, Table
from ctrl_ft.settings.config.text import BuildRecords, Encoding, Reading, Text
from ctrl_ft.settings.config.train import Plan, Train

__all__ = [
    "AUTO",
    "DEFAULT_ENCODER",
    "DEFAULT_MODEL",
    "NO_ENCODER",
    "SCRATCH",
    "TABLE_SUFFIXES",
    "Attribute",
    "BuildRecords",
    "Encoding",
    "Evaluate",
    "Export",
    "Generate",
    "Hardware",
    "Loading",
    "Plan",
    "Reading",
    "Rewording",
    "Rewrite",
    "Sampling",
    "Serve",
    "Synthesize",
    "Table",
    "Text",
    "Train",
]
