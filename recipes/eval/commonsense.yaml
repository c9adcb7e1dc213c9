# CODI's CommonsenseQA set, for a model that was trained on its train split with drop_last_step: false. Not run here.
sets:
  - name: CommonsenseQA
    dataset_name: zen-E/CommonsenseQA-GPT4omini
    split: validation
    prompt_column: question
    steps_column: cot
    completion_column: answer
