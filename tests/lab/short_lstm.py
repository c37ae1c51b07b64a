"""A reader's own file, for the command line to run."""

import dataclasses

from normlib.lab.experiments import EXPERIMENTS

mine = dataclasses.replace(EXPERIMENTS["lstm"], name="mine", steps=30, rates=[0.01], seeds=2)
