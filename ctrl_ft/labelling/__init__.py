"""The labeller: a calibrated linear classifier on a sentence encoder and on the language model's middle layer."""
