#!/usr/bin/env bash
# Trains nano into OUT/model, on one core of a CPU. START is the earlier nano, which models/nano/README.md says how to
# get. Run again, it resumes.
# Usage: nano.sh START OUT [flags for every run of specflow-train, such as --exclude BENCHMARK]
set -euo pipefail
readonly usage="usage: nano.sh START OUT [flags]"
readonly start="${1:?$usage}" out="${2:?$usage}"
shift 2

common=(
    --weights all --optimiser muon --bf16 False --workers 0 --warmup-steps 20
    --learning-rate 3e-4 --final-learning-rate 5e-6 --task maze maze maze lake lake lake room --varied
    # Under DETAIL: low nearly every workspace has stale upper bands.
    --stale 0.9
)
# RoPE aliases at about 25 cells. Long, thin levels teach such distances at a small cost.
thin=(3x40 40x3 4x32 32x4 2x56 56x2)

specflow-train flow "${common[@]}" --model "$start" --out "$out/flow" --steps 1100 --unsolvable 0.1 \
    --size "${thin[@]}" 8x32 32x8 2x12 12x2 4 6 8 8 12 16 16 32 32 32 --batch-size 16 --batch-cells 1024 \
    --schedule cosine cosine cosine linear fixed --flow-steps 1 2 3 4 5 5 5 5 5 5 6 8 \
    --detail low low low low low low low low mid high \
    --thin-wide-bands --max-band-tokens 1024 --freeze-text-encoder --compile "$@"

controller=(
    --style detail --size "${thin[@]}" 2x12 12x2 3 4 5 6 8 8 8 12 12 16 16 20 32 32 32 32 --batch-size 24 --batch-cells 2048
    --queries "$(dirname "$0")/queries.txt" --new-tokens $'\nDETAIL: low' $'\nDETAIL: mid' --drawn 0.1
)
specflow-train controller "${common[@]}" "${controller[@]}" --model "$out/flow" --out "$out/controller" --steps 750 "$@"
specflow-train controller "${common[@]}" "${controller[@]}" --model "$out/controller" --out "$out/model" --steps 280 \
    --task maze maze lake lake room room --learning-rate 1.5e-4 --seed 1 "$@"
