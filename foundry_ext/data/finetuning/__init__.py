"""The `finetuning` loader: pairs and conversations, from records to packed rows."""
