"""Run `eval` and `generate` as the command line does, and score the same thing with plain transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from foundry_ext import cli


def command(*words):
    """Unlike `cli.main`, this lets errors through and leaves the process's logging alone."""
    args = cli._parser().parse_args(list(map(str, words)))
    args.run(args)


def evaluated(output, *words):
    """The results of `eval`, or None on a rank that writes none."""
    command("eval", *words, "--output", output)
    return json.loads(Path(output).read_text()) if Path(output).exists() else None


def plain_model(folder):
    is_seq2seq = AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto_class = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, attn_implementation="eager", dtype=torch.float64).eval()
