"""Trains the parts of a SpecFlow model, and writes a folder that the engine runs as it is."""


class InputError(Exception):
    """Something that the user can put right. It is shown without a traceback."""
