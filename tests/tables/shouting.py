"""A task that needs no model, and so shows what the path from a table to a table itself does."""

import csv
import dataclasses

from ctrl_ft.settings import config
from ctrl_ft.tables.extending import extend
from ctrl_ft.tables.task import Task
from tests.support import random_model

MODEL = random_model()  # Its codes are A and Café.


class Shouting(Task):
    title = "Shouting"

    def __init__(self, stops_at=None, meanwhile=lambda: None):
        self.added = {"loud": str}
        self.stops_at = stops_at
        self.meanwhile = meanwhile
        self.firsts = []

    def __call__(self, lines, first, seed):
        if first == self.stops_at:
            raise KeyboardInterrupt
        self.meanwhile()
        self.firsts.append(first)
        return [{"loud": line.document.text.upper() or None} for line in lines]

    def summarize(self, done):
        return {}


def shouted(given, output=None, task=None, trained=None, **options):
    model = dataclasses.replace(MODEL, history={"settings": trained or {}})
    return extend(model, config.Attribute(input=given, output=output, **options), task or Shouting())


def cells_of(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))
