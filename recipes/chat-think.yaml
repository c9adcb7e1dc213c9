# A starting point for a thinking model, on chats whose reasoning is in <think> tags or reasoning_content.
# Global batch 32, meant for one 80 GB GPU. Run only at toy size.
# Real traces are far longer than any in docs/results.md, so check it with `hf-latent compare` before you rely on it.
model_name_or_path: Qwen/Qwen3-0.6B
dtype: bfloat16
use_peft: true
lora_r: 128
lora_alpha: 32

dataset_name: chats.jsonl  # yours
validation_size: 200
max_length: 4096

output_dir: outputs/chat-think
num_train_epochs: 3
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
activation_checkpointing: true
learning_rate: 2e-4
use_muon: false
disable_dropout: false
adam_beta2: 0.999
warmup_steps: 0.03
bf16: true
eval_strategy: epoch
save_strategy: epoch
eval_generation_rows: 0  # long answers need a scorer; see `hf-latent eval --scorer`
load_best_model_at_end: true
seed: 0
