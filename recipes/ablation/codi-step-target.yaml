# CODI with step targets. One arm of benchmarks/ablation.py. Run on 1 CPU core; global batch 64.
model_name_or_path: tiny
num_latent_steps: 6
latent_training: unrolled
cue: "=>"
dataset_name: task:chain

answer_weight: 1
teacher_weight: 1
distill_weight: 1
pmps_weight: 0
step_target_weight: 1
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0
step_decay: 0.7

output_dir: outputs/codi-step-target
max_steps: 800
per_device_train_batch_size: 64
use_muon: true
learning_rate: 5e-3
warmup_steps: 50
adam_beta2: 0.98
