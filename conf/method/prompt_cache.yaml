_target_: chunkreuse.methods.PromptCache
encoding: independent  # each module alone; schema is one causal pass, which a lower tier loads whole
encode_after: nothing  # sits just before what is encoded; prefix is the root's text before any module
