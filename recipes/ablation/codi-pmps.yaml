# CODI with PMPS. One arm of benchmarks/ablation.py. Run on 1 CPU core; global batch 64.
model_name_or_path: tiny
num_latent_steps: 6
latent_training: unrolled
cue: "=>"
pmps_options: {num_prototypes: 96}
dataset_name: task:chain

answer_weight: 1
teacher_weight: 1
distill_weight: 1
pmps_weight: 0.5
step_target_weight: 0
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0
pmps_target: shared
position_bias_start: 50
position_bias_ratio: 1

output_dir: outputs/codi-pmps
max_steps: 800
per_device_train_batch_size: 64
use_muon: true
learning_rate: 5e-3
warmup_steps: 50
adam_beta2: 0.98
