"""What the fork server imports once for all the processes that tests start."""

import gc

import llmfoundry  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.pipelining  # noqa: F401
from transformers import (  # noqa: F401
    Gemma2ForCausalLM,
    Gemma3ForCausalLM,
    GemmaForCausalLM,
    LlamaForCausalLM,
    T5ForConditionalGeneration,
)

gc.freeze()
