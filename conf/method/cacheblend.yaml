# The authors' code, under a true causal mask.
_target_: chunkreuse.methods.CacheBlend
ratio: 0.15
encode_after: bos
deviation: v  # the squared distance of values (v), of rotated keys (k), or the sum (kv)
check_layers: [1]  # where the set narrows; all is every layer from 1 but the last
refresh: true  # whether a check layer keeps fresh KV for all the tokens that reach it, or only for those selected
mask: causal  # or bottom_right, which is not causal
