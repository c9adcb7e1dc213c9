# GSM8K and the arithmetic test sets of CODI (Shen et al., arXiv 2502.21074), as its code loads them. Not run here.
#   hf-latent eval CHECKPOINT --config recipes/eval/codi-sets.yaml
sets:
  - {name: GSM8K, dataset_name: openai/gsm8k, dataset_config: main, split: test}
  - {name: SVAMP, dataset_name: ChilleD/SVAMP, split: train+test, prompt_column: question_concat, completion_column: Answer}
  - {name: GSM-Hard, dataset_name: juyoung-trl/gsm-hard, split: train, prompt_column: instruction, completion_column: response}
  - {name: MultiArith, dataset_name: ChilleD/MultiArith, split: test, prompt_column: question, completion_column: final_ans}
