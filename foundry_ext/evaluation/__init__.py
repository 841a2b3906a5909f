"""Measure a model: the likelihood of text, generated answers, and lm-evaluation-harness's tasks."""
