"""Files that generate text, from a keras-hub `CausalLM`.

decoder.py traces the model's `call_with_cache`. attention.py finds each attention in that trace,
so that a runtime's own can take its place. vocabulary.py has the tokenizer and the special tokens.
litert_lm.py and onnx_genai.py each give one runtime its endpoints and its package (formats.py).
saving.py runs the steps, of which checking.py is the last.
"""
