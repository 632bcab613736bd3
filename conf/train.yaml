defaults:
  - config
  - _self_

output_dir: ???  # gets weights.safetensors

train:
  steps: 200
  batch_size: 1  # examples in a step, for each process
  lr: null  # null means the method's own
  seed: 0  # of the parameters and the order of examples
  context_tokens: null  # draw an example's chunks up to so many tokens, and at least two; null takes them all
  cloze: 4  # questions made from the chunks' own text, beside the example's
  validation: 16  # the task's first examples, whose passages are not trained on
  validate_every: 100
  checkpoint_every: 10  # steps; after a kill, the same command goes on to the same parameters
  mixed_precision: null  # bf16 or fp16
  recompute: null  # run each layer again in the backward pass, to save memory; null is true on a GPU, false on a CPU
