# Source: PMPS (Li et al., arXiv 2609.09928), from a summary of the paper.
# Global batch 256, meant for 2 GPUs of 80 GB, with accelerate launch. It has not been run here.
model_name_or_path: openai-community/gpt2
num_latent_steps: 6
latent_training: unrolled
pmps_options: {num_prototypes: 24, feat_dim: 128, hidden_mlp: 512, temperature: 0.1, match_temperature: 0.3,
  epsilon: 0.05, sinkhorn_iterations: 3, sinkhorn_scope: batch, direction: cot_to_latent, use_projector: true}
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
pmps_weight: 0.5
step_target_weight: 0
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0
drop_last_step: true
# The paper's position schedule is not known; this is the library's.
position_bias_start: 10
position_bias_ratio: 0.5

output_dir: outputs/gpt2-pmps
num_train_epochs: 40
per_device_train_batch_size: 128
per_device_eval_batch_size: 128
learning_rate: 3e-3
use_muon: false
disable_dropout: false
adam_beta2: 0.999
pmps_target: shared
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
