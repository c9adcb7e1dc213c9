# For `hf-latent train-exits`: lossless exits for a model that stays as it is. Run on 1 CPU core; global batch 8.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
exit_layers: [1]
exit_vocab_size: 4096

dataset_name: openai/gsm8k
dataset_config: main
dataset_train_split: train[:1024]
max_new_tokens: 128
generation_batch_size: 32

output_dir: outputs/exits-smollm2-instruct
num_train_epochs: 5
per_device_train_batch_size: 8
learning_rate: 3e-3
weight_decay: 0.1
use_cpu: true
logging_steps: 128
save_strategy: epoch
save_total_limit: 1
seed: 0
