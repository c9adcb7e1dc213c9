# Teacher forcing's defaults. One arm of benchmarks/ablation.py. Run on 1 CPU core; global batch 64.
model_name_or_path: tiny
latent_training: teacher_forced
num_latent_steps: 6
cue: "=>"
dataset_name: task:chain

output_dir: outputs/teacher-forced
max_steps: 800
per_device_train_batch_size: 64
use_muon: true
learning_rate: 5e-3
warmup_steps: 50
adam_beta2: 0.98
