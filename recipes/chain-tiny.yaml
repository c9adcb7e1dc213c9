# A tiny Llama, from random weights, unrolled on short chains. Run on 2 CPU cores; global batch 64.
model_name_or_path: tiny
num_latent_steps: 6
cue: "=>"
latent_training: unrolled

dataset_name: task:chain
dataset_train_split: train[:64000]

output_dir: outputs/chain-tiny
max_steps: 1000
per_device_train_batch_size: 64
use_muon: true
learning_rate: 5e-3
warmup_steps: 50
adam_beta2: 0.98
use_cpu: true
logging_steps: 100
save_strategy: "no"
seed: 0
