"""Datasets and tokenizers: reading users' files, and turning their text into token ids."""
