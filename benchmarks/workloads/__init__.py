"""Each workload turns a setting into contests. Importing this loads every library, so that none counts as memory."""

from transformers.utils import logging

from workloads import compiling, cpu_paths, decoding, embedding, shakespeare, step, sweep

logging.set_verbosity_error()
logging.disable_progress_bar()

WORKLOADS = {
    "sweep": sweep.sweep,
    "own-loop": step.own_loop,
    "gpt2": decoding.gpt2,
    "t5": decoding.t5,
    "minilm": embedding.minilm,
    "step": step.eager,
    "step-compiled": step.compiled,
    "compile": compiling.step,
    "ladder": compiling.ladder,
    "step-bfloat16": step.bfloat16,
    "shakespeare": shakespeare.shakespeare,
    "cpu-paths": cpu_paths.cpu_paths,
}
CPU_ONLY = ("sweep", "own-loop", "cpu-paths", "compile", "ladder")
