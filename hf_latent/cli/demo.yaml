# The demo's latent model: a tiny Llama, from random weights, on long calculations. Run on 1 CPU core; global batch 32.
model_name_or_path: tiny
cue: "=>"
latent_training: teacher_forced  # readable latents take longer to learn this than a demo has

dataset_name: task:arithmetic
dataset_train_split: train[:32000]

output_dir: outputs/demo/model
max_steps: 1000
per_device_train_batch_size: 32
use_muon: true
learning_rate: 5e-3
warmup_steps: 50
adam_beta2: 0.98
use_cpu: true
logging_steps: 100
save_strategy: "no"
seed: 0
