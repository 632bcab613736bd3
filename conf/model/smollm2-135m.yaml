name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder, of a model or a peft adapter
revision: null  # on the hub
dtype: null  # float32, bfloat16 or float16; null is float32 on a CPU, bfloat16 on a GPU
device: null  # cpu, cuda, cuda:N or mps; null is the GPU with the fewest jobs, or the CPU
