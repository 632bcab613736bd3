# A made-up question that needs two chunks. Needs no data.
_target_: chunkreuse.tasks.synthetic.generated.TwoHop
limit: 8
offset: 0  # records to skip
seed: 0
max_tokens: null  # in a prompt; the model's context bounds it too
max_new_tokens: 16
passages: 6  # up to 3,800; subjects repeat past 10, which is harder
chunk_tokens: null  # pads each passage to whole chunks; null: a chunk per passage
order: shuffled  # shuffled, given, gold_first, gold_middle or gold_last
stored: 1.0  # the share of the chunks that the history holds
history: shuffled  # or same: in the request's order, as a prefix of it
