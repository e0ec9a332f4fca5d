"""The paper's GRPO comparison, on TRL."""

import re
from collections.abc import Sequence
from typing import Any

import datasets
import transformers
import trl

from ..episode import directives
from ..files import Json
from . import InputError
from .controller import stop_token, user_turn
from .model_folder import Export
from .options import Grpo
from .prompts import Prompter
from .run import Run
from .trainable import Trainable


def actions_of(thought: str) -> list[str]:
    """An answer counts as one action."""
    told = directives(thought)
    if "ANSWER" in told:
        return [told["ANSWER"].strip().lower()]
    return re.findall(r"[^\W_]+", told.get("ACTION_PLAN", told.get("A_PREFIX", "")).lower())


def prefix_share(plan: Sequence[str], expected: Sequence[str]) -> float:
    """The longest correct prefix, over the expected plan's length."""
    if not expected:
        return float(not plan)
    matches = [action == wanted for action, wanted in zip(plan, expected, strict=False)]
    return [*matches, False].index(False) / len(expected)


def prefix_reward(completions: list[list[Json]], thought: list[str], **_: Any) -> list[float]:
    replies = (completion[0]["content"] for completion in completions)
    return [prefix_share(actions_of(reply), actions_of(own)) for reply, own in zip(replies, thought, strict=True)]


def prompts(run: Run, prompter: Prompter, count: int) -> Any:
    """Made only as they are needed. The library hashes this function, so it must not hold on to the run."""
    data, framing, markers = run.data, run.framing, prompter.markers

    def examples(batch: Json) -> Json:
        rows = [data.batch(index, 0, 1)[0] for index in batch["index"]]
        texts = [framing.controller_text(row) for row in rows]
        for row, text in zip(rows, texts, strict=True):
            if marker := markers.search(text):
                raise InputError(f"{row.place}: TRL would read {marker[0]} as a special token, and the engine as text")
        return {
            "prompt": [user_turn(text) for text in texts],
            "image": [framing.controller_view(framing.workspace(row, "before")) for row in rows],
            "thought": [row.thought for row in rows],
        }

    return datasets.Dataset.from_dict({"index": range(count)}).with_transform(examples)


class Records(transformers.TrainerCallback):
    def __init__(self, run: Run) -> None:
        self.run = run

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self.run.write_curves(state.log_history)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save and state.is_world_process_zero:
            self.run.begin()


def fit_policy(run: Run, options: Grpo) -> None:
    replies, per_pass = options.batch_size * options.rollouts, options.rows_per_pass
    if options.weights == "scratch":
        raise InputError("a new controller earns no reward: train it with `controller --style whole` first")
    if replies % per_pass:
        raise InputError(f"--micro-batch must divide a step's {replies} replies")
    manifest = run.with_facts(run.manifest)
    prompter = Prompter(run.model.part("controller"), run.model.processor("controller"))
    # TRL saves the processor with each checkpoint, which takes all of its parts.
    prompter.processor.video_processor = transformers.Qwen2VLVideoProcessor()
    controller = Trainable(run, "controller", options.weights)
    config = trl.GRPOConfig(
        output_dir=str(run.folder),
        num_generations=options.rollouts,
        beta=options.kl,
        loss_type="grpo",
        temperature=options.temperature,
        max_completion_length=manifest.max_thought_tokens,
        # A reply with a picture's token in it could not be read back.
        generation_kwargs={
            "suppress_tokens": [token for token in prompter.special_ids.values() if token != stop_token(run)]
        },
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=replies // per_pass,
        max_steps=run.steps,
        learning_rate=options.learning_rate,
        lr_scheduler_type="polynomial",
        lr_scheduler_kwargs={"lr_end": min(options.final_rate, options.learning_rate * (1 - 1e-9))},
        warmup_steps=options.warmup_steps,
        shuffle_dataset=False,
        seed=options.seed,
        bf16=run.bf16,
        use_cpu=run.accelerator.device.type == "cpu",
        activation_checkpointing=options.recomputes,
        logging_steps=options.log_every,
        save_steps=options.save_every,
        save_total_limit=2,
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        controller.adapted,
        prefix_reward,
        config,
        prompts(run, prompter, run.steps * options.batch_size * run.processes),
        processing_class=prompter.processor,
        callbacks=[Records(run)],
    )
    if trainer.ref_model is not None:
        # TRL reads the reference from disk, without the LoRAs that were merged into the controller.
        trainer.accelerator.unwrap_model(trainer.ref_model).load_state_dict(controller.network.state_dict())
    # The state is a checkpoint's last file.
    whole = [state.parent for state in run.folder.glob("checkpoint-*/trainer_state.json")]
    trainer.train(max(map(str, whole), key=lambda path: int(path.rpartition("-")[2]), default=None))
    if trainer.is_world_process_zero():
        export = Export(run.model, options.out)
        controller.export(export)
        export.finish(manifest)
