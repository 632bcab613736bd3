_target_: chunkreuse.methods.PIE
mode: rotate  # conflict splices with no rotation; ignore shows the old text up to the end of the last match
recompute: 0  # also recompute this many tokens after each edit; arXiv 2609.17983 is reported to use 32
min_match: 4  # a shorter equal run between edits is computed again
