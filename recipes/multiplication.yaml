# For `hf-latent compare`, on what benchmarks/multiplication.py writes. Run on 1 CPU core; global batch 32.
model_name_or_path: outputs/4x4/base
cue: "=>"
pmps_options: {hidden_mlp: 128}
latent_training: teacher_forced
tokens_per_latent: 2

dataset_name: outputs/4x4/train.txt

# Every token of this chain matters, so the latents must be exact. The answer is a sum that the chain leaves out.
next_latent_weight: 5
answer_weight: 2
teacher_weight: 0
gate_weight: 0

output_dir: outputs/4x4/runs
num_train_epochs: 1
per_device_train_batch_size: 32
use_muon: true
learning_rate: 1e-2
warmup_steps: 50
adam_beta2: 0.98
logging_steps: 250
save_steps: 1000
