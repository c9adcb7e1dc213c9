# For benchmarks/tasks.py, on StepGame. Run on 1 H100; global batch 32.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
use_peft: true
pmps_delay: 0  # as in the recorded run; leave it out of your own
tf32: true  # needs a recent GPU

dataset_name: stepgame/train.jsonl

output_dir: outputs/stepgame
max_steps: 1200
per_device_train_batch_size: 32
eval_strategy: "no"
per_device_eval_batch_size: 250
logging_steps: 100
save_steps: 200
