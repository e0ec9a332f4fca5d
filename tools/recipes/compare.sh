#!/usr/bin/env bash
# Trains small models from scratch in each of the paper's ways of reasoning, and scores them across sizes into OUT/sweep.
# Run again, it resumes. Usage: compare.sh OUT [flags for every run of specflow-train]
# Each way gets 2 x STEPS steps of 32 rows: in one network, or half in each of two. GRPO goes on from the text model.
set -euo pipefail
readonly out="${1:?usage: compare.sh OUT [flags]}"
shift
readonly steps="${STEPS:-1000}" task="${TASK:-lake}" count="${COUNT:-100}"
read -ra sizes <<<"${SIZES:-3 4 6 8}"

# Nano's architecture at half the depth. Only its configs and its text encoder are used.
python - "$out/shapes" <<'PYTHON'
import shutil
import sys
from pathlib import Path

from specflow_tools.files import NANO, read_json, write_json

shapes = Path(shutil.copytree(NANO, sys.argv[1], dirs_exist_ok=True))
flow, controller = (shapes / part / "config.json" for part in ("transformer", "controller"))
tower = read_json(controller)["vision_config"] | {"depth": 3, "deepstack_visual_indexes": [1]}
write_json(flow, read_json(flow) | {"num_layers": 5})
write_json(controller, read_json(controller) | {"vision_config": tower})
PYTHON

levels=(--task "$task" --size "${sizes[@]}" "$@")
scratch=(
    "${levels[@]}" --weights scratch --batch-size 32 --optimiser muon --stale 1
    --learning-rate 2e-3 --final-learning-rate 1e-4 --warmup-steps 30
)
flow=(--model "$out/shapes" --flow-steps 2 --guidance 1 --freeze-text-encoder)

specflow-train flow "${scratch[@]}" "${flow[@]}" --out "$out/flow" --steps "$steps" --schedule fixed
for mode in specflow accumulate; do
    specflow-train controller "${scratch[@]}" --model "$out/flow" --out "$out/$mode" --steps "$steps" --mode "$mode"
done
specflow-train controller "${scratch[@]}" --model "$out/flow" --out "$out/text-sft" --steps $((2 * steps)) \
    --mode text --style whole --stale 0 --wear 0
specflow-train grpo "${levels[@]}" --model "$out/text-sft" --out "$out/text-grpo" --steps $((1 + steps / 20)) \
    --weights all --batch-size 8 --micro-batch 32 --learning-rate 2e-5
# A route is two pixels wide, which the lowest band cannot show.
specflow-train flow "${scratch[@]}" "${flow[@]}" --out "$out/image" --steps $((2 * steps)) \
    --mode image --style whole --schedule linear --thin-wide-bands --stale 0

cd "$out"
IFS=,
specflow sweep --out sweep --overwrite --model specflow,accumulate,text-sft,text-grpo,image \
    --task "$task" --size "${sizes[*]}" --count "$count"
