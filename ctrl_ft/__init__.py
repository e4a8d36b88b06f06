"""Fine-tune transformers that write under control codes. The public functions are in `ctrl_ft.api`."""

__version__ = "0.1.0"
