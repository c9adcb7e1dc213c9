#!/usr/bin/env bash
# Tunes PMPS on three-operation chains with one seed, then checks the default setting against CODI on fresh seeds.
# Arguments go to ablation.py, such as --jobs 2.
set -euo pipefail
cd "$(dirname "$0")/.."
ablate() {
    python benchmarks/ablation.py recipes/ablation/codi.yaml recipes/ablation/codi-pmps.yaml --tasks chain3 "$@"
}
held='position_bias_ratio: 1, position_bias_start'
many='pmps_options: {num_prototypes: 96}'

ablate "$@" --seeds 10 --updates 1000 --output_dir outputs/pmps-search \
    --set 'num_latent_steps: 3, position_bias_start: 10, position_bias_ratio: 0.5, pmps_options: {num_prototypes: 24}' \
    --vary 'pmps_weight: 0.15' 'pmps_weight: 2' 'position_bias_start: 0' \
    'pmps_options: {num_prototypes: 8}' "$many" \
    'pmps_options: {num_prototypes: 24, direction: both}' \
    'pmps_options: {num_prototypes: 24, direction: latent_to_cot}' \
    'pmps_options: {num_prototypes: 24, sinkhorn_scope: sample}' \
    'pmps_options: {num_prototypes: 24, use_projector: false}' \
    "$held: 50" "$held: 50, pmps_weight: 0.2" \
    "$held: 50, pmps_options: {num_prototypes: 24, direction: both}" \
    "$held: 50, pmps_options: {num_prototypes: 24, use_projector: false}" \
    "$held: 50, $many" "$held: 300" "$held: 300, $many" "$held: 300, $many, pmps_weight: 1"

ablate "$@" --seeds 11 12 13 --updates 1600 --output_dir outputs/pmps-check --set 'num_latent_steps: 3'
