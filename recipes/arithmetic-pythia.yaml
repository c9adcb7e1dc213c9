# pythia-70m with LoRA and teacher forcing, on long calculations. Run on 1 CPU core; global batch 16.
model_name_or_path: EleutherAI/pythia-70m
use_peft: true
latent_training: teacher_forced

dataset_name: task:arithmetic
dataset_train_split: train[:32000]

output_dir: outputs/arithmetic
max_steps: 2000
per_device_train_batch_size: 16
logging_steps: 50
save_steps: 250
