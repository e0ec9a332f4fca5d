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
specflow-train controller "${common[@]}" "${controller[@]}" --model "$out/controller" --out "$out/rooms" --steps 280 \
    --task maze maze lake lake room room --learning-rate 1.5e-4 --seed 1 "$@"

hard=("${common[@]}" --binary "$(dirname "$(realpath "$0")")/hard_hops.py")
specflow-train flow "${hard[@]}" --model "$out/rooms" --out "$out/hard-flow" --steps 560 --seed 2 --learning-rate 2e-4 \
    --task maze maze lake room room --unsolvable 0.1 \
    --size "${thin[@]}" 2x16 16x2 3x16 16x3 5 6 8 8 10 12 12 16 20 32 --batch-size 16 --batch-cells 1024 \
    --schedule cosine cosine cosine linear fixed --flow-steps 1 1 1 2 3 4 5 5 5 5 5 6 \
    --detail low low low low low low low low low low low low mid mid high \
    --thin-wide-bands --max-band-tokens 1024 --freeze-text-encoder --compile "$@"

# The controller learns `ANSWER: no path` on small levels, where rows are cheap. Without twins it only guesses.
hard+=(--style detail --queries "$(dirname "$0")/queries.txt")
small=(--batch-size 32 --batch-cells 1024 --learning-rate 7e-4)
specflow-train controller "${hard[@]}" "${small[@]}" --model "$out/hard-flow" --out "$out/closed" --steps 900 --seed 2 \
    --task maze maze maze lake lake room --unsolvable 0.5 --size 3 4 4 5 5 6 6 8 8 2x12 12x2 12 \
    --final-learning-rate 3e-4 "$@"
TWIN_SHARE=0.9 specflow-train controller "${hard[@]}" "${small[@]}" --model "$out/closed" --out "$out/twins" \
    --steps 600 --seed 3 --task maze maze maze maze lake lake room --unsolvable 0.6 --size 3 3 4 4 5 5 6 8 2x6 6x2 \
    --final-learning-rate 4e-4 "$@"

# A wrong `no path` is worse than a missed one, so levels without a solution become rare towards the end.
large=(--batch-size 24 --batch-cells 2048)
oblong=(3x40 40x3 4x32 32x4 2x12 12x2)
TWIN_SHARE=0.5 specflow-train controller "${hard[@]}" "${large[@]}" --model "$out/twins" --out "$out/large" \
    --steps 700 --seed 4 --task maze maze maze lake lake room --unsolvable 0.3 \
    --size "${oblong[@]}" 4 6 8 8 12 12 16 16 20 32 32 --learning-rate 4e-4 --final-learning-rate 1.5e-4 "$@"
TWIN_SHARE=0.25 specflow-train controller "${hard[@]}" "${large[@]}" --model "$out/large" --out "$out/rare" \
    --steps 720 --seed 5 --task maze maze lake lake room --unsolvable 0.12 --drawn 0.06 \
    --size "${oblong[@]}" 3 3 4 5 6 8 8 12 16 16 20 32 32 32 --learning-rate 2e-4 "$@"

# The hard hops cost the flow some of its skill on plain ones, which these last two stages restore.
specflow-train flow "${common[@]}" --model "$out/rare" --out "$out/plain-flow" --steps 300 --seed 3 --learning-rate 1e-4 \
    --task maze lake room room --size 3x40 40x3 2x16 16x2 16x3 3x8 4 5 5 6 6 6 8 8 12 --batch-size 16 --batch-cells 600 \
    --schedule cosine cosine cosine linear fixed --flow-steps 1 2 3 4 5 5 5 5 5 5 5 5 5 5 5 5 5 5 5 8 \
    --detail low low low low low low low low low low low low mid mid high \
    --thin-wide-bands --max-band-tokens 1024 --freeze-text-encoder --compile "$@"
TWIN_SHARE=0.3 AGENT_IN_GAP=1 specflow-train controller "${hard[@]}" "${large[@]}" --model "$out/plain-flow" \
    --out "$out/model" --steps 200 --seed 6 --task maze maze lake room room --unsolvable 0.15 --drawn 0.06 \
    --size 3x40 40x3 2x12 12x2 3 4 5 6 6 8 8 12 16 32 --learning-rate 8e-5 "$@"
