"""The process behind `StubGpu`: requests come on stdin and answers leave on stdout, both pickled."""

import ctypes
import faulthandler
import gc
import os
import pickle
import sys
import tempfile
import traceback
from unittest import mock


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()
    import torch

    # Asking for GPUs would forbid them to forked processes.
    with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: 0):
        import composer  # noqa: F401
        import torch._inductor.compile_fx
        import torch.distributed.pipelining
        from composer.utils.collect_env import get_composer_env_dict
        from transformers import Gemma2ForCausalLM, LlamaForCausalLM, T5Model  # noqa: F401

        from tests.support.stub_gpu import counting

        get_composer_env_dict()
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        card, call = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryFile() as answer:
            if (child := os.fork()) == 0:
                counting.driver.stub_choose(card.sm, ctypes.c_size_t(int(card.gib * 2**30)))
                try:
                    counting.make_up_values(card)
                    function, args = pickle.loads(call)
                    answer.write(pickle.dumps((None, function(*args))))
                except BaseException:
                    answer.write(pickle.dumps((traceback.format_exc(), None)))
                for stream in (answer, sys.stdout, sys.stderr):
                    stream.flush()
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            answer.seek(0)
            answers.write(answer.read() or pickle.dumps((f"The process died with status {status}.", None)))
            answers.flush()


if __name__ == "__main__":
    serve()
