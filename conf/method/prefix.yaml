_target_: chunkreuse.methods.Prefix
block: 1  # only whole blocks of this many tokens are stored and hit
breakpoints: false  # store and resume only at marked spans, four at most; a changed setting, such as tool_choice, loses the messages
min_tokens: 0  # a shorter prefix is neither stored nor read
lifetime: null  # seconds on the trace's clock since a prefix was last used, or the provider's time if that is longer
