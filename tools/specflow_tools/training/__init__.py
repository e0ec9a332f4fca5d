"""Trains the parts of a SpecFlow model, and writes a folder that the engine runs as it is."""

from specflow import Error

# Something that the user can put right, whether the engine or the trainer finds it. It is shown without a traceback.
InputError = Error
