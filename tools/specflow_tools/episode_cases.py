"""Cases for whole episodes of the reference loop."""

from dataclasses import dataclass, replace

from .episode import Model, Settings
from .expected import Networks, Result
from .network_cases import ALIGNED

FROM_WORKSPACE = Settings(
    start="workspace",
    schedule="cosine",
    steps=5,
    guidance=4.0,
    condition="trace",
    condition_template="{guide}<|im_end|>",
    max_hops=3,
    max_thought_tokens=6,
)


@dataclass(frozen=True)
class Episode:
    # With an area, hops start from noise and are edits as the stock pipeline makes them.
    encoder_area: int | None
    seed: int

    def __call__(self, networks: Networks) -> Result:
        pipeline, settings = networks.pipeline(), FROM_WORKSPACE
        if self.encoder_area:
            user_turn = "Picture 1: <|vision_start|><|image_pad|><|vision_end|>{guide}"
            settings = replace(
                settings,
                start="noise",
                schedule="dense",
                steps=3,
                condition_template=pipeline.prompt_template_encode.format(user_turn),
                condition_skip=pipeline.prompt_template_encode_start_idx,
                encoder_area=self.encoder_area,
                rescale=True,
            )
        controller, transformer = networks.language_model("qwen3-vl"), networks.transformer("edit/transformer")
        model = Model(settings, controller, networks.text_encoder, transformer, networks.vae, pipeline.scheduler)
        query = f"Find path {self.seed} through the maze."

        outputs, inputs, thoughts, leads = {}, {}, [], []
        for number, hop in enumerate(model.hops(networks.picture(ALIGNED), query)):
            leads.append(networks.lead(hop.thought.logits))
            thoughts.append(hop.thought)
            outputs[f"workspace.{number}"] = hop.workspace
            outputs[f"logits.{number}"] = hop.thought.logits
            outputs[f"workspace.{number + 1}"] = hop.drawn
            if hop.noise is not None:
                inputs[f"noise.{number}"] = hop.noise
        facts = {
            "picture": ALIGNED,
            "query": query,
            "settings": vars(settings),
            "ids": [thought.prompt_ids for thought in thoughts],
            "tokens": [thought.tokens for thought in thoughts],
            "thoughts": [thought.text for thought in thoughts],
            "least_lead": min(leads),
        }
        return Result(facts, outputs, inputs)
