#!/usr/bin/env bash
# Trains the next nano from the built-in one into OUT/model, and scores the two. Made for one GPU; run again, it resumes.
# Usage: nano.sh OUT [flags for both runs of specflow-train]
set -euo pipefail
readonly out="${1:?usage: nano.sh OUT [flags]}"
shift

common=(
    --weights all --optimiser muon --warmup-steps 100 --final-learning-rate 1e-5 --workers 12 --batch-size 384
    --task maze maze maze lake lake room room --varied --unsolvable 0.2 --style detail
    --size 3 4 5 6 7 8 8 8 12 12 16 16 20 24 32 32 1x12 12x1 2x16 16x2 3x32 32x3 5x12 20x9
    # Under DETAIL: low nearly every workspace has stale upper bands.
    --stale 0.8
)

specflow-train flow "${common[@]}" --model nano --out "$out/flow" --steps 3000 --learning-rate 5e-4 \
    --batch-cells 8192 --thin-wide-bands --detail low low high \
    --schedule cosine cosine cosine linear fixed dense --flow-steps 1 2 3 4 5 5 5 5 6 7 8 "$@"

specflow-train controller "${common[@]}" --model "$out/flow" --out "$out/model" --steps 6000 --learning-rate 5e-4 \
    --batch-cells 12288 --queries "$(dirname "$0")/queries.txt" --new-tokens $'\nDETAIL: low' 'ANSWER: no path' "$@"

python -m specflow_tools.scorecard "$out/model"
