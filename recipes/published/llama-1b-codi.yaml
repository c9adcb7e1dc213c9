# Source: CODI (Shen et al., arXiv 2502.21074).
# Global batch 128, meant for one 80 GB GPU. It has not been run here.
# CODI's scripts also drop answers that do not start with a digit; this recipe keeps them.
model_name_or_path: meta-llama/Llama-3.2-1B-Instruct
dtype: bfloat16
num_latent_steps: 6
latent_training: unrolled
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
max_length: 200
max_dropped_ratio: 0.2

answer_weight: 0
codi_answer_weight: 1
teacher_weight: 1
distill_weight: 0
codi_distill_weight: 20
pmps_weight: 0
step_target_weight: 0
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0
drop_last_step: true

output_dir: outputs/llama-1b-codi
num_train_epochs: 10
per_device_train_batch_size: 128
per_device_eval_batch_size: 128
learning_rate: 8e-4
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
