_target_: chunkreuse.methods.DriftBlend
ratio: 0.15
encode_after: background
match: auto  # chunks or edits does that match alone, and stores only what it needs
exact_first: true  # false stores one encoding of each chunk
correct: true  # false selects and recomputes only
risk_threshold: null  # a request with a higher risk is served again at fallback_ratio
fallback_ratio: 1.0
