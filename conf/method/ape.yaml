_target_: chunkreuse.baselines.APE
temperature: 0.9  # divides the logits over chunk keys
scale: 0.9  # their log-sum-exp is multiplied by scale * temperature
