"""The SavedModel: the decoder, the scorer, the codes and the tokenizer as TensorFlow graphs."""
