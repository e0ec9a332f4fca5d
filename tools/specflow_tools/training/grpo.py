"""The paper's GRPO comparison, on TRL."""

from collections.abc import Sequence
from typing import Any

import datasets
import transformers
import trl

from specflow.pictures import as_image

from ..files import Json
from ..stock import load_processor
from . import InputError
from .model_folder import Export
from .options import Grpo
from .preprocessor import Preprocessor
from .rewards import Reward, score
from .rows import Row
from .run import Run
from .trainable import Trainable


def example(row: Row, preprocessor: Preprocessor, special_tokens: Sequence[str]) -> Json:
    """TRL takes a message, and applies the chat template itself."""
    text = preprocessor.native.trace_text(preprocessor.query(row), row.trace)
    if token := next((token for token in special_tokens if token in text), None):
        raise InputError(f"{row.place}: TRL would read {token} as a special token, and the engine as text")
    content = [{"type": "text", "text": text}, {"type": "image"}]
    view = preprocessor.controller_view(preprocessor.workspace(row, "before"))
    return {"prompt": [{"role": "user", "content": content}], "image": as_image(view), "row": row}


def prompts(run: Run, preprocessor: Preprocessor, special_tokens: Sequence[str], count: int) -> Any:
    """Made only as they are needed. The library hashes this function, so it must not hold on to the run."""
    data = run.data

    def examples(batch: Json) -> Json:
        made = [example(data.batch(index, 0, 1)[0], preprocessor, special_tokens) for index in batch["index"]]
        return {column: [each[column] for each in made] for column in made[0]}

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


def fit_policy(run: Run, options: Grpo, reward: Reward) -> None:
    replies, per_pass = options.batch_size * options.rollouts, options.rows_per_pass
    if options.weights == "scratch":
        raise InputError("a new controller earns no reward: train it with `controller --style whole` first")
    if replies % per_pass:
        raise InputError(f"--micro-batch must divide a step's {replies} replies")
    manifest = run.with_facts(run.manifest)
    preprocessor = Preprocessor(run.model, manifest, "controller")
    processor = load_processor(run.model.processor("controller"))
    specials = {
        number: token.content for number, token in processor.tokenizer.added_tokens_decoder.items() if token.special
    }
    [stop_token] = preprocessor.native.thought_ids("")
    # TRL saves the processor with each checkpoint, which takes all of its parts.
    processor.video_processor = transformers.Qwen2VLVideoProcessor()
    controller = Trainable(run, "controller", options.weights)
    config = trl.GRPOConfig(
        output_dir=str(run.folder),
        num_generations=options.rollouts,
        beta=options.kl,
        loss_type="grpo",
        temperature=options.temperature,
        max_completion_length=manifest.max_thought_tokens,
        # A reply with a picture's token in it could not be read back.
        generation_kwargs={"suppress_tokens": [token for token in specials if token != stop_token]},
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

    def row_reward(completions: list[list[Json]], row: list[Row], **_: Any) -> list[float]:
        return [score(reward, reply[0]["content"], each) for reply, each in zip(completions, row, strict=True)]

    trainer = trl.GRPOTrainer(
        controller.adapted,
        row_reward,
        config,
        prompts(run, preprocessor, list(specials.values()), run.steps * options.batch_size * run.processes),
        processing_class=processor,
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
