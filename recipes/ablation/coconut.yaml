# Coconut's curriculum, with one latent per step. One arm of benchmarks/ablation.py. Run on 1 CPU core; global batch 64.
model_name_or_path: tiny
num_latent_steps: 4
latent_training: unrolled
latent_projection: false
cue: "=>"
dataset_name: task:chain

coconut_weight: 1
coconut_latents_per_step: 1
answer_weight: 0
teacher_weight: 0
distill_weight: 0
pmps_weight: 0
step_target_weight: 0
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0

output_dir: outputs/codi
max_steps: 800
per_device_train_batch_size: 64
use_muon: true
learning_rate: 5e-3
warmup_steps: 50
adam_beta2: 0.98
