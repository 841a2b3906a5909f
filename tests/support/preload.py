"""What the fork server imports once for all the processes that tests start."""

import gc

import llmfoundry  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.pipelining  # noqa: F401
from composer.utils.collect_env import get_composer_env_dict
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, T5ForConditionalGeneration  # noqa: F401

# Composer pays for these in every process: it imports all causal models, and asks for the CPU's name.
list(MODEL_FOR_CAUSAL_LM_MAPPING.values())
get_composer_env_dict()
gc.freeze()
