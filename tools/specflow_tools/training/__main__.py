"""`specflow-train`: trains a flow or a controller. The same command resumes a run that was stopped."""

import sys

from ..installed import BAD_INPUT, needs_extra
from . import InputError

with needs_extra("train"):
    import pydantic
    import tyro

    from .api import train
    from .options import Controller, Flow, Grpo, describe


def parse(arguments: list[str] | None) -> Flow | Controller | Grpo:
    return tyro.cli(Flow | Controller | Grpo, args=arguments, prog="specflow-train", description=__doc__)


def main(arguments: list[str] | None = None) -> None:
    try:
        train(parse(arguments))
    except (InputError, OSError, pydantic.ValidationError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT)


if __name__ == "__main__":
    main()
