# Made-up agent conversations with one change each. Needs no data.
_target_: chunkreuse.tasks.agent.edit.AgentEdit
limit: 19  # examples take the 19 kinds of change in turn
seed: 0
max_new_tokens: 8
kinds: null  # one kind or a list; null means all
turns: 2  # of small talk after the change
records: 5  # in the tool result or the source; past 5, some are like the one asked for
