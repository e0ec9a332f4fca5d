"""Training from Python. The options are the flags of `specflow-train`."""

import sys
from dataclasses import replace

from . import InputError
from .options import Controller, Flow, Grpo
from .rewards import Reward, load_reward, name_of

__all__ = ["Controller", "Flow", "Grpo", "train"]


def train(options: Flow | Controller | Grpo, reward: Reward | None = None) -> None:
    """Writes the model to `options.out`, or resumes the run there. `reward` is for GRPO."""
    if reward and not isinstance(options, Grpo):
        raise InputError("only GRPO takes a reward")
    if isinstance(options, Grpo):
        # The run stores the name, and so refuses to resume with another reward.
        options = replace(options, reward=name_of(reward)) if reward else options
        reward = reward or load_reward(options.reward)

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

            assert reward
            fit_policy(run, options, reward)
        else:
            fit(run, FlowTask(run, options) if isinstance(options, Flow) else ControllerTask(run, options))
