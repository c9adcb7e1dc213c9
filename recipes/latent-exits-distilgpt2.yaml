# Exits inside latent steps, with halting. Run on 1 CPU core with bf16; global batch 16.
model_name_or_path: distilbert/distilgpt2
dtype: float32
attn_implementation: eager  # on a CPU, bf16 sdpa is several times slower
num_latent_steps: 4
latent_training: unrolled
cue: " =>"
latent_exits: true
exit_layers: [1, 2, 3]
use_peft: true
lora_r: 32
lora_alpha: 32

dataset_name: task:graph
dataset_train_split: train[:9600]
dataset_test_split: validation[:100]

teacher_weight: 0
distill_weight: 0
pmps_weight: 0
gate_weight: 0
step_target_weight: 1
step_decay: 0.1
halt_weight: 0.5
halt_target: correct
latent_exit_weight: 0.1

output_dir: outputs/latent-exits-distilgpt2
max_steps: 600
per_device_train_batch_size: 16
per_device_eval_batch_size: 100
use_muon: true
disable_dropout: true
learning_rate: 1.5e-3
warmup_steps: 0.03
adam_beta2: 0.98
bf16: true
use_cpu: true
logging_steps: 25
eval_strategy: steps
eval_steps: 100
save_steps: 100
save_total_limit: 1
seed: 0
