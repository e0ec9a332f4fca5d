"""The flow's objectives: the paper's Algorithm 2 on the straight path, and rollouts of the guided sampler."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import avg_pool2d, mse_loss, pad

from ..stock import Vae, grid_of, load_scheduler, pack, unpack
from . import InputError
from .flow_batch import FlowBatch, PrepareFlow, Texts
from .loop import Measures, Task
from .model_folder import Export, Manifest
from .options import Flow
from .preprocessor import Preprocessor
from .run import Run
from .sampler import Hop, Step, guided
from .trainable import Trainable
from .wear import Wear

# Of a rollout's rows. The others get any guidance from 1 to one more than the model's.
OWN_GUIDANCE_SHARE = 0.6
# At the first step only the picture tells the null branch what is being drawn, so its error there is partly noise.
FIRST_NULL_WEIGHT = 0.5
# Of the root of each block's error, which keeps pulling at the small errors that would add up over many hops.
ROOT_WEIGHT = 0.1
# Nearer to the end, the way to the target is zero over zero.
LATEST_TIME = 0.999
PIXELS_PER_TOKEN = 4


@dataclass(frozen=True)
class Scene:
    """A batch on the device. The pictures are coefficients, and `texts` may go on with the rows' null texts."""

    hop: Hop
    before: torch.Tensor
    after: torch.Tensor
    texts: torch.Tensor
    text_mask: torch.Tensor
    is_detour: torch.Tensor

    def rows(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.before.device)


def sampler_settings(manifest: Manifest, options: Flow) -> Manifest:
    """The new model's. Its own default stays if it is among what is trained."""
    given = {"start": options.start, "guidance": options.guidance, "condition": options.condition}
    fields: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    trained: dict[str, Any] = {"condition": [options.condition]} if options.condition else {}
    if schedules := options.schedule:
        trained["schedule"] = list(dict.fromkeys(schedules))
        fields["schedule"] = manifest.schedule if manifest.schedule in schedules else schedules[0]
    if counts := options.flow_steps:
        trained["steps"] = [min(counts), max(counts)]
        fields["steps"] = manifest.steps if manifest.steps in counts else counts[0]
    if fields.get("start", manifest.start) == "workspace" and options.path != "straight":
        guidance = fields.get("guidance", manifest.guidance)
        trained["guidance"] = [min(1.0, guidance), guidance + 1]
    return manifest.changed(trained, **fields)


class FlowTask(Task):
    options: Flow
    prepare: PrepareFlow

    def __init__(self, run: Run, options: Flow, is_frozen: bool = False) -> None:
        super().__init__()
        self.run, self.options, model = run, options, run.model
        self.settings = settings = sampler_settings(run.manifest, options)
        self.from_noise = settings.start == "noise"
        if self.from_noise and options.path == "rollout":
            raise InputError("a start from noise has no one target to roll out towards: use --path straight")
        self.is_rollout = not self.from_noise and options.path != "straight"
        self.wear = Wear.of(settings, options)
        preprocessor = Preprocessor(model, settings, "text_encoder")
        self.prepare = PrepareFlow(preprocessor, options, self.wear.needs_first, self.is_rollout)

        self.transformer = Trainable(run, "transformer", "frozen" if is_frozen else options.weights)
        if options.compile:
            self.transformer.network.compile_repeated_blocks(dynamic=True)
        is_frozen = is_frozen or options.is_lora or options.freeze_text_encoder
        self.text_encoder = Trainable(run, "text_encoder", "frozen" if is_frozen else options.weights)
        self.vae = Vae(run.runtime, model.part("vae")) if settings.vae else None
        self.scheduler = load_scheduler(model.part("scheduler")) if settings.scheduler else None

    def forward(self, batch: FlowBatch) -> Measures:
        scene = self.scene(batch, self.wear)
        return {"loss": self.rollout_loss(scene) if self.is_rollout else self.straight_loss(scene)}

    def probe(self, batch: FlowBatch) -> Measures:
        scene = self.scene(batch, self.wear)
        drawn, side = self.draw(scene, torch.randn_like(scene.before)), scene.hop.steps[-1].side
        return {"drawing_error": mse_loss(scene.hop.picture(drawn, side), scene.hop.picture(scene.after, side)).sqrt()}

    def export(self, export: Export) -> Manifest:
        self.transformer.export(export)
        self.text_encoder.export(export)
        return self.settings

    @torch.no_grad()
    def latents(self, pictures: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.vae.encode(picture) for picture in pictures]).float() if self.vae else pictures

    def encode(self, texts: Texts) -> tuple[torch.Tensor, torch.Tensor]:
        with self.run.autocast():
            hidden = self.text_encoder.network.base_model(**texts.inputs, use_cache=False).last_hidden_state
        mask = torch.arange(hidden.shape[1], device=hidden.device) < texts.lengths[:, None]
        skip = self.settings.condition_skip
        return hidden[:, skip:].index_select(0, texts.prompts), mask[texts.prompts, skip:]

    def scene(self, batch: FlowBatch, wear: Wear) -> Scene:
        before = wear(self.latents(batch.before), None if batch.first is None else self.latents(batch.first))
        hop = self.plan(batch, before.shape[-2:])
        after = hop.coefficients(self.latents(batch.after))
        return Scene(hop, hop.coefficients(before), after, *self.encode(batch.texts), batch.is_detour)

    def plan(self, batch: FlowBatch, size: torch.Size) -> Hop:
        """The batch's own hop, or else the widest that keeps to --max-band-tokens."""
        limit = self.options.max_band_tokens or math.inf
        for schedule, detail in ((batch.schedule, batch.detail), ("cosine", "mid"), ("fixed", "low")):
            hop = Hop.plan(self.settings.changed(schedule=schedule, steps=batch.steps), detail, self.scheduler, size)
            if size.numel() * (hop.steps[-1].side / hop.block) ** 2 / PIXELS_PER_TOKEN <= limit:
                break
        return hop

    def predict(
        self, scene: Scene, picture: torch.Tensor, side: int, texts: torch.Tensor, sigma: torch.Tensor
    ) -> torch.Tensor:
        """The network's output, which points from the result towards the start. `texts` index the scene's."""
        hop, network, pictures = scene.hop, self.transformer.network, [picture]
        if self.from_noise:
            reference = scene.before[texts % len(scene.before)]
            pictures.append(hop.picture(reference, hop.block if self.settings.whole_references else side))

        def keep_time_exact(_module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            # diffusers rounds the time to bf16 before it multiplies it by 1,000, and the engine does not.
            return pad(sigma, (0, len(arguments[0]) - len(sigma))), *arguments[1:]

        with self.run.autocast(), network.time_text_embed.register_forward_pre_hook(keep_time_exact):
            output = network(
                hidden_states=torch.cat([pack(each) for each in pictures], 1),
                encoder_hidden_states=scene.texts.index_select(0, texts),
                encoder_hidden_states_mask=scene.text_mask[texts],
                timestep=sigma,
                img_shapes=[[(1, *grid_of(each)) for each in pictures]] * len(picture),
            ).sample
        rows, columns = grid_of(picture)
        return unpack(output[:, : rows * columns].float(), (rows, columns))

    def branches(self, scene: Scene, picture: torch.Tensor, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The conditioned and the null output, for the scene's first rows."""
        rows, sigma = scene.rows(len(picture)), picture.new_full([2 * len(picture)], step.sigma)
        texts = torch.cat([rows, rows + len(scene.before)])
        return self.predict(scene, picture.repeat(2, 1, 1, 1), step.side, texts, sigma).chunk(2)

    def draw(self, scene: Scene, unit_noise: torch.Tensor) -> torch.Tensor:
        """The coefficients after a hop, as the engine would leave them."""
        hop, guidance = scene.hop, scene.before.new_tensor(self.settings.guidance)
        state = hop.starting_noise(unit_noise) if self.from_noise else scene.before
        for step in hop.steps:
            branches = self.branches(scene, hop.picture(state, step.side), step)
            state = hop.advance(state, step, guided(*branches, guidance, self.settings.rescale))
        return state

    def rollout_loss(self, scene: Scene) -> torch.Tensor:
        """Guidance throws the state off the straight path, so both branches learn the way back from where it lands."""
        hop, state, own = scene.hop, scene.before, self.settings.guidance
        others = 1 + own * torch.rand(len(state), device=state.device)
        guidance, losses = torch.where(torch.rand_like(others) < OWN_GUIDANCE_SHARE, own, others), []
        for index, step in enumerate(hop.steps):
            if self.options.thin_wide_bands:
                widening = step.side / hop.block * self.settings.block / self.settings.bands[0]
                state = state[: max(1, int(len(scene.before) / widening**2))]
            picture, target = (hop.picture(each, step.side) for each in (state, scene.after[: len(state)]))
            conditioned, null = self.branches(scene, picture, step)
            side = round(step.side / hop.block * self.settings.block)
            misses = [miss(picture - step.sigma * output, target, side) for output in (conditioned, null)]
            # A null branch that starts towards the expert's drawing keeps a single guided step from overshooting.
            null_weight = FIRST_NULL_WEIGHT * ~scene.is_detour[: len(state)] if index == 0 else 1
            losses.append((misses[0] + misses[1] * null_weight).mean())
            output = guided(conditioned.detach(), null.detach(), guidance[: len(state)], self.settings.rescale)
            state = hop.advance(state, step, output)
        return torch.stack(losses).mean()

    def straight_loss(self, scene: Scene) -> torch.Tensor:
        hop, count = scene.hop, len(scene.before)
        time = torch.rand(count) if self.options.time == "uniform" else torch.randn(count).sigmoid()
        # A time falls into one of the hop's steps, and takes its band and a sigma from its range.
        position = time.clamp(max=LATEST_TIME) * len(hop.steps)
        table = torch.tensor([(step.side, step.sigma, step.next_sigma) for step in hop.steps])
        sides, high, low = table[position.long()].T
        sigmas, total = torch.lerp(high, low, position.frac()).to(scene.before), scene.before.new_zeros(())
        for side in sides.int().unique().tolist():
            rows = scene.rows(count)[(sides == side).to(sigmas.device)]
            picture, target = self.on_the_path(scene, rows, side, sigmas[rows])
            total = total + mse_loss(self.predict(scene, picture, side, rows, sigmas[rows]), target) * len(rows) / count
        return total

    def on_the_path(
        self, scene: Scene, rows: torch.Tensor, side: int, sigma: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The small picture at `sigma`, and the output that would carry it to its target."""
        hop, end = scene.hop, scene.hop.picture(scene.after[rows], side)
        if self.from_noise:
            velocity = torch.randn_like(end) - end
        else:
            # A band waits until it opens, and then has only the rest of the hop to get there.
            openings = hop.by_opening([1 / step.sigma for step in hop.steps]).to(end)
            velocity = hop.picture((scene.before[rows] - scene.after[rows]) * openings, side)
        return end + sigma.view(-1, 1, 1, 1) * velocity, velocity


def miss(landing: torch.Tensor, target: torch.Tensor, side: int) -> torch.Tensor:
    """How far a straight run at a branch's output would end from the target, for each row."""
    errors = avg_pool2d((landing - target).square().mean(1), side, ceil_mode=True)
    return (errors + ROOT_WEIGHT * (errors + 1e-4).sqrt()).mean((1, 2))
