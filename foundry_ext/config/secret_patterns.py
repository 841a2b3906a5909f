from foundry_ext.redaction import hide_in_text

__all__ = ["hide_in_text"]
