"""`specflow-train`: trains a flow or a controller. The same command resumes a run that was stopped."""

import sys

import pydantic
import tyro

from . import InputError
from .options import Controller, Flow, Grpo, describe

BAD_INPUT = 2


def train(options: Flow | Controller | Grpo) -> None:
    # These take seconds to import, which --help should not wait for.
    from ..stock import silence_libraries
    from .controller import ControllerTask
    from .flow import FlowTask
    from .loop import fit
    from .model_folder import MANIFEST
    from .run import Run

    silence_libraries()
    with Run(options) as run:
        if (options.out / MANIFEST).exists():
            # An engine may be running from its files.
            print(f"{options.out} is already trained", file=sys.stderr)
        elif isinstance(options, Grpo):
            from .grpo import fit_policy

            fit_policy(run, options)
        else:
            fit(run, FlowTask(run, options) if isinstance(options, Flow) else ControllerTask(run, options))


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
