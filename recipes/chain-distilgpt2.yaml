# Teaches distilgpt2, through LoRA, to do up to three operations in latents. Run on 1 CPU core with bf16; global batch 64.
# chain-distilgpt2-control.yaml is the same training without latents.
model_name_or_path: distilbert/distilgpt2
dtype: bfloat16
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
num_latent_steps: 3
latent_training: unrolled
cue: " =>"
use_peft: true
lora_r: 64
lora_alpha: 64

dataset_name: task:chain3
dataset_train_split: train[:64000]
dataset_test_split: validation[:200]

answer_weight: 1
teacher_weight: 0
distill_weight: 0
pmps_weight: 0
step_target_weight: 1
step_decay: 0.2
gate_weight: 0
decisiveness_weight: 0
exit_weight: 0
skip_weight: 0
halt_weight: 0

output_dir: outputs/chain-distilgpt2
max_steps: 1000
per_device_train_batch_size: 64
per_device_eval_batch_size: 100
disable_dropout: true
use_muon: true
learning_rate: 2e-3
warmup_steps: 20
adam_beta2: 0.98
bf16: true
use_cpu: true
logging_steps: 50
eval_strategy: steps
eval_steps: 100
save_steps: 100
save_total_limit: 1
seed: 0
