"""What the fork server imports once for all the processes that tests start."""

import gc

import llmfoundry  # noqa: F401
import matplotlib.figure  # noqa: F401
import torch.distributed.checkpoint
import torch.distributed.pipelining  # noqa: F401
from composer.utils.collect_env import get_composer_env_dict
from transformers import LlamaForCausalLM, T5ForConditionalGeneration  # noqa: F401

get_composer_env_dict()  # Composer would ask for the CPU's name in every process
gc.freeze()
