"""Text on the host: the tokenizer, chat templates and files of prompts."""
