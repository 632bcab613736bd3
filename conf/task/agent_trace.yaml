# Your own transcripts or captured requests, in OpenAI's or Anthropic's message form.
_target_: chunkreuse.tasks.agent.trace.AgentTrace
path: null
limit: null
offset: 0  # conversations or captured requests to skip
seed: 0
max_tokens: null  # the window; the model's context bounds it too
max_new_tokens: 48
policy: null  # captured, append, truncate, prune, prune_if_cheaper or compact; null goes by the file
from_turn: 1  # earlier turns are only history
history: 4  # earlier requests that the store has seen; null means all, which interleaved sessions need
chain: false  # serve them with the method, so that its errors add up
interval: 10.0  # seconds between requests, where the file has no times
keep: 2  # the newest turns, which a policy leaves alone
result_tokens: 32  # truncate: what stays of an old tool result
compact_tokens: 1024  # compact: once older messages exceed this
horizon: 10  # prune_if_cheaper: the requests over which pruning must pay
write_rate: 1.25  # prune_if_cheaper: the prices that it decides by
read_rate: 0.1
