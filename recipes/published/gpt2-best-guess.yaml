# Source: our own guess: CODI's settings, step targets after MUX (arXiv 2607.18264), and parallel
# latents after PCCoT (arXiv 2506.18582).
# Global batch 128, meant for one 80 GB GPU. It has not been run here.
model_name_or_path: openai-community/gpt2
num_latent_steps: 24
latent_training: unrolled
latent_iterations: 3
step_joiner: space
projection_gain: 1
prompt_format: text
cue: "The answer is:"
use_peft: true
lora_r: 128
lora_alpha: 32
lora_dropout: 0.1
lora_target_modules: all-linear

dataset_name: zen-E/GSM8k-Aug
dataset_train_split: train
validation_size: 1000
max_length: 512

answer_weight: 0
codi_answer_weight: 1
teacher_weight: 1
distill_weight: 0
codi_distill_weight: 1
pmps_weight: 0
step_target_weight: 1
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0
drop_last_step: true
step_decay: 0.7

output_dir: outputs/gpt2-best-guess
num_train_epochs: 40
per_device_train_batch_size: 128
per_device_eval_batch_size: 128
learning_rate: 3e-3
use_muon: false
disable_dropout: false
adam_beta2: 0.999
lr_scheduler_type: cosine
warmup_steps: 0.03
weight_decay: 0.1
max_grad_norm: 2
bf16: true
logging_steps: 100
eval_strategy: epoch
save_strategy: epoch
save_total_limit: 2
load_best_model_at_end: true
metric_for_best_model: accuracy
seed: 0
